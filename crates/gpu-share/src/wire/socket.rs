//! Unix sockets that keep packets whole, never block, and carry descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::cmsg_space;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
    recvmsg, sendmsg, shutdown, socket_with,
};

use super::greeting::{Greeting, LENGTH};
use crate::{Error, Result};

const MOST_FILES: usize = 3;

pub(crate) fn new() -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
        .map_err(Error::io("make a socket"))
}

pub(crate) fn own_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The user of the process at the other end, by the system's word.
pub(crate) fn peer_user(socket: &OwnedFd) -> Result<u32> {
    // Not by rustix, whose type cannot hold the process id 0 of a peer in another container.
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (to, mut size) = ((&raw mut peer).cast(), size_of_val(&peer) as libc::socklen_t);
    let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: the pointers are to locals, and the size is that of the first.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, to, &mut size) } {
        0 => Ok(peer.uid),
        _ => Err(Error::io("ask who has connected")(io::Error::last_os_error())),
    }
}

pub(crate) fn send(socket: &OwnedFd, greeting: &Greeting, files: &[BorrowedFd<'_>]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MOST_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    let bytes = greeting.encode();
    match sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL) {
        Ok(_) => Ok(()),
        Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => Err(Error::PeerGone),
        Err(error) => Err(Error::io("send to the other process")(error)),
    }
}

/// The next packet, if one is there.
pub(crate) fn receive(socket: &OwnedFd) -> Result<Option<(Greeting, Vec<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MOST_FILES))];
    // One byte more shows a packet that is too long.
    let (mut bytes, mut control) = ([0; LENGTH + 1], RecvAncillaryBuffer::new(&mut space));
    let into = &mut [IoSliceMut::new(&mut bytes)];
    let packet = match recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
        Err(Errno::CONNRESET) => return Err(Error::PeerGone),
        received => received.map_err(Error::io("receive from the other process"))?,
    };
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.extend(received);
        }
    }
    if packet.bytes == 0 {
        return Err(Error::PeerGone);
    }
    let greeting = Greeting::decode(&bytes[..packet.bytes.min(LENGTH + 1)])?;
    if packet.flags.contains(ReturnFlags::CTRUNC) && files.len() < MOST_FILES {
        return Err(Error::io("receive descriptors")(Errno::MFILE));
    }
    Ok(Some((greeting, files)))
}

/// Blocks for up to `wait` until any of `sockets` has a packet or has been closed, and says which.
pub(crate) fn readable<'a>(
    sockets: impl IntoIterator<Item = BorrowedFd<'a>>,
    wait: Duration,
) -> Result<Vec<bool>> {
    let watch = |socket| PollFd::from_borrowed_fd(socket, PollFlags::IN);
    let mut sockets = Vec::from_iter(sockets.into_iter().map(watch));
    match poll(&mut sockets, Timespec::try_from(wait).ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => {
            Ok(sockets.iter().map(|one| !one.revents().is_empty()).collect())
        }
        Err(error) => Err(Error::io("wait for the other process")(error)),
    }
}

/// Whether the other end has gone, within `wait`. Nothing may follow the greetings, so a packet ends the
/// connection too.
pub(crate) fn has_ended(socket: &OwnedFd, wait: Duration) -> Result<bool> {
    Ok(readable([socket.as_fd()], wait)? == [true])
}

/// Ends a connection, even if a child has a copy of its descriptor.
pub(crate) fn hang_up(socket: &OwnedFd) {
    _ = shutdown(socket, Shutdown::Both);
}
