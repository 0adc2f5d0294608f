//! The one packet that each side sends.
//!
//! | Bytes | Field |
//! |---|---|
//! | 8 | `gpushare` |
//! | 4 | The version, of this packet and of all that comes with it. Every version begins with these two |
//! | 4 | A [`Request`] or an [`Answer`] |
//! | 4 | The sender's process id |
//! | 32 | Its program's name, filled up with zeros |

use std::fmt;
use std::path::Path;

use super::reader::Reader;
use super::socket;
use crate::{Error, Result};

const MAGIC: [u8; 8] = *b"gpushare";
const VERSION: u32 = 1;
pub(super) const LENGTH: usize = 52;

/// Another process. The system vouches for the user, and the rest is what the process says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// Its id, in its own namespace.
    pub id: u32,
    /// The id of the user that it runs as.
    pub user: u32,
    /// The start of its program's name.
    pub program: String,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} ({:?}, user {})", self.id, self.program, self.user)
    }
}

/// What a caller asks for, and the files that it gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// The manifest and the page.
    Attach = 1,
    /// The manifest, the page and the control memory.
    Channel = 2,
    /// The manifest and the list of holders.
    Status = 3,
}

impl Request {
    pub(crate) fn from_code(code: u32) -> Result<Self> {
        let mut known = [Self::Attach, Self::Channel, Self::Status].into_iter();
        let unknown = || Error::malformed(format!("{code} is no type of request"));
        known.find(|&request| request as u32 == code).ok_or_else(unknown)
    }

    /// The error for this request, made of an owner of the other kind.
    pub(crate) fn wrong_kind(self) -> Error {
        let (tensors, channel) = ("a publication", "a channel");
        let (asked, offered) =
            if self == Self::Channel { (channel, tensors) } else { (tensors, channel) };
        Error::WrongKind { asked, offered }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Admitted = 100,
    WrongUser = 101,
    WrongKind = 102,
    Malformed = 103,
    Silent = 104,
    Full = 105,
}

impl Answer {
    /// Turns any answer to `request` but an admission into the caller's error.
    pub(crate) fn check(code: u32, request: Request) -> Result<()> {
        use Answer::*;
        let mut known = [Admitted, WrongUser, WrongKind, Malformed, Silent, Full].into_iter();
        Err(match known.find(|&answer| answer as u32 == code) {
            Some(Admitted) => return Ok(()),
            Some(WrongUser) => Error::NotAdmitted { user: socket::own_user() },
            Some(WrongKind) => request.wrong_kind(),
            Some(Full) => Error::Full,
            Some(Silent) => Error::PeerGone,
            Some(Malformed) => Error::malformed("it could not read our request"),
            None => Error::malformed(format!("{code} is no type of answer")),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Greeting {
    pub(crate) code: u32,
    process: u32,
    program: [u8; 32],
}

impl Greeting {
    pub(crate) fn of_this_process(code: u32) -> Self {
        let (path, mut program) = (std::env::args_os().next().unwrap_or_default(), [0; 32]);
        let name = Path::new(&path).file_name().unwrap_or_default().as_encoded_bytes();
        program.iter_mut().zip(name).for_each(|(to, &byte)| *to = byte);
        Self { code, process: std::process::id(), program }
    }

    pub(crate) fn sender(&self, user: u32) -> Process {
        let name = self.program.split(|&byte| byte == 0).next().unwrap_or_default();
        Process { id: self.process, user, program: String::from_utf8_lossy(name).into_owned() }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let numbers = [VERSION, self.code, self.process].map(u32::to_le_bytes);
        [&MAGIC, numbers.as_flattened(), &self.program].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader(bytes);
        if reader.array().ok() != Some(MAGIC) {
            return Err(Error::malformed("it is not of this protocol"));
        }
        let theirs = reader.u32()?;
        if theirs != VERSION {
            return Err(Error::WrongVersion { ours: VERSION, theirs });
        } else if bytes.len() != LENGTH {
            let length = if bytes.len() < LENGTH { "shorter" } else { "longer" };
            return Err(Error::malformed(format!("it is {length} than {LENGTH} bytes")));
        }
        Ok(Self { code: reader.u32()?, process: reader.u32()?, program: reader.array()? })
    }
}
