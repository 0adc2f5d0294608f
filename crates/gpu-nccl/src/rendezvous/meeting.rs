//! How ranks agree on an id, over any store.
//!
//! Each rank keeps one card there, with a random number that is new for this meeting. The first
//! member leads. The others copy its number onto their cards, and it lists theirs on its own. So a
//! card counts only if it holds the reader's own number, which no card of an earlier run can.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{Rendezvous, RendezvousError};
use crate::deadline::Deadline;
use crate::id::fingerprint;
use crate::{Result, UniqueId};

/// What a call to the store gets even at the deadline, to learn who is missing and to say so.
const LAST_WORD: Duration = Duration::from_millis(500);

pub(super) fn nonce() -> u64 {
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Card {
    nonce: u64,
    size: u32,
    /// The leader's number, as last seen.
    echo: Option<u64>,
    /// On the leader's card: the number of each rank that has echoed its own.
    present: BTreeMap<u32, u64>,
    id: Option<UniqueId>,
    fault: Option<Fault>,
}

/// An error that the ranks pass on to each other.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum Fault {
    Missing(Vec<u32>),
    Duplicate(u32),
    Size { rank: u32, size: u32, other: u32, other_size: u32 },
}

/// The keys of one meeting.
struct Board<'a> {
    at: &'a Rendezvous,
    prefix: String,
    deadline: Deadline,
}

impl<'a> Board<'a> {
    fn new(at: &'a Rendezvous, topic: &str, members: &[u32], deadline: Deadline) -> Self {
        // The whole job has one name whatever its size, so that ranks which disagree still meet.
        let whole = members.iter().copied().eq(0..at.size);
        let name = format!("{:?}", (&at.run, topic, if whole { &[] } else { members }));
        // The 1 is the version of the cards.
        Self { at, prefix: format!("gpurt1-{}", fingerprint(name.as_bytes())), deadline }
    }

    /// Makes a call to the store, again and again while that cannot be reached.
    fn ask<T>(
        &self,
        key: impl std::fmt::Display,
        call: impl Fn(&str, Duration) -> io::Result<T>,
    ) -> Result<T, RendezvousError> {
        let key = format!("{}-{key}", self.prefix);
        loop {
            match call(&key, self.deadline.left().max(LAST_WORD)) {
                Ok(answer) => return Ok(answer),
                Err(error) if !may_pass(&error) => {
                    return Err(RendezvousError::store(&self.at.place, error));
                }
                Err(error) if self.deadline.has_passed() => {
                    let (place, waited) = (self.at.place.as_str().into(), self.deadline.waited());
                    return Err(RendezvousError::Unreachable {
                        place,
                        waited,
                        error: Arc::new(error),
                    });
                }
                Err(_) => self.deadline.pause(),
            }
        }
    }

    /// What is no card is as good as absent.
    fn read(&self, rank: u32) -> Result<Option<Card>, RendezvousError> {
        let bytes = self.ask(rank, |key, timeout| self.at.store.get(key, timeout))?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    fn write(&self, card: &Card) -> Result<(), RendezvousError> {
        let bytes = serde_json::to_vec(card).unwrap_or_default();
        self.ask(self.at.rank, |key, timeout| self.at.store.set(key, &bytes, timeout))
    }

    /// The members other than this one that have no card at all.
    fn absent(&self, members: &[u32]) -> Result<Vec<u32>, RendezvousError> {
        let others = members.iter().filter(|&&rank| rank != self.at.rank);
        others
            .filter_map(|&rank| self.read(rank).map(|c| c.is_none().then_some(rank)).transpose())
            .collect()
    }

    /// Takes in the followers' cards.
    fn lead(&self, members: &[u32], card: &mut Card) -> Result<(), RendezvousError> {
        for &rank in &members[1..] {
            let Some(theirs) = self.read(rank)?.filter(|c| c.echo == Some(card.nonce)) else {
                continue;
            };
            let twice = *card.present.entry(rank).or_insert(theirs.nonce) != theirs.nonce;
            let fault = self.size_fault(rank, &theirs).or(twice.then_some(Fault::Duplicate(rank)));
            card.fault = card.fault.take().or(theirs.fault).or(fault);
        }
        let missing = self.unlisted(members, card);
        if card.fault.is_none() && !missing.is_empty() && self.deadline.has_passed() {
            card.fault = Some(Fault::Missing(missing));
        }
        Ok(())
    }

    /// Takes in the leader's card.
    fn follow(&self, members: &[u32], card: &mut Card) -> Result<(), RendezvousError> {
        let leader = self.read(members[0])?;
        card.echo = leader.as_ref().map(|leader| leader.nonce);
        let live = leader.as_ref().filter(|l| l.present.get(&self.at.rank) == Some(&card.nonce));
        if let Some(leader) = live {
            (card.id, card.fault) = (leader.id, leader.fault.clone());
        }
        if card.id.is_some() || card.fault.is_some() || !self.deadline.has_passed() {
            return Ok(());
        }
        // A leader that counts fewer ranks never looks at this one's card.
        let size_fault = leader.as_ref().and_then(|leader| self.size_fault(members[0], leader));
        let mut missing =
            live.map_or_else(|| self.absent(members), |l| Ok(self.unlisted(members, l)))?;
        if missing.is_empty() || live.is_none() && !missing.contains(&members[0]) {
            missing.insert(0, members[0]);
        }
        card.fault = size_fault.or(Some(Fault::Missing(missing)));
        Ok(())
    }

    fn unlisted(&self, members: &[u32], leader: &Card) -> Vec<u32> {
        members[1..].iter().copied().filter(|rank| !leader.present.contains_key(rank)).collect()
    }

    fn size_fault(&self, rank: u32, card: &Card) -> Option<Fault> {
        let (size, other, other_size) = (card.size, self.at.rank, self.at.size);
        (size != other_size).then_some(Fault::Size { rank, size, other, other_size })
    }

    fn error(&self, fault: Fault) -> RendezvousError {
        match fault {
            Fault::Missing(ranks) => {
                RendezvousError::Missing { ranks, waited: self.deadline.waited() }
            }
            Fault::Duplicate(rank) => RendezvousError::DuplicateRank { rank },
            Fault::Size { rank, size, other, other_size } => {
                RendezvousError::SizeMismatch { rank, size, other, other_size }
            }
        }
    }
}

fn may_pass(error: &io::Error) -> bool {
    use ErrorKind::*;
    let broken = [ConnectionReset, ConnectionAborted, NotConnected, BrokenPipe, UnexpectedEof];
    let away = [ConnectionRefused, HostUnreachable, NetworkUnreachable, AddrNotAvailable];
    let slow = [TimedOut, WouldBlock, Interrupted, StaleNetworkFileHandle];
    broken.iter().chain(&away).chain(&slow).any(|&kind| kind == error.kind())
}

impl Rendezvous {
    /// Waits for `members`, and gives each the id that the first of them makes once all are there.
    pub(crate) fn share_id(
        &self,
        topic: &str,
        members: &[u32],
        deadline: Deadline,
        make: impl Fn() -> Result<UniqueId>,
    ) -> Result<UniqueId> {
        let (board, leads) = (Board::new(self, topic, members, deadline), members[0] == self.rank);
        let mut card = Card { nonce: nonce(), size: self.size, ..Card::default() };
        board.write(&card)?;
        loop {
            if leads { board.lead(members, &mut card) } else { board.follow(members, &mut card) }?;
            // A follower that has its answer needs no more of a store that may be closing.
            match card {
                Card { id: Some(id), .. } => return Ok(id),
                Card { fault: Some(ref fault), .. } if !leads => {
                    let _ = Board::new(self, topic, members, Deadline::after(Duration::ZERO))
                        .write(&card);
                    return Err(board.error(fault.clone()).into());
                }
                _ => {}
            }
            // Only a live process can have written over this one's card.
            let stored = board.read(self.rank)?;
            if stored.as_ref().is_some_and(|stored| stored.nonce != card.nonce) {
                card.fault = Some(Fault::Duplicate(self.rank));
            } else if leads && card.fault.is_none() && card.present.len() + 1 == members.len() {
                card.id = Some(make()?);
            }
            if stored.as_ref() != Some(&card) {
                board.write(&card)?;
            }
            match card {
                Card { fault: Some(fault), .. } => return Err(board.error(fault).into()),
                Card { id: Some(id), .. } => return Ok(id),
                _ => deadline.pause(),
            }
        }
    }

    /// Agrees on who is left of `members`. The first rank whose `window` ends decides for all, so
    /// that no two groups can form. `topic` must never have been used before.
    pub(crate) fn survivors(
        &self,
        topic: &str,
        members: &[u32],
        window: Duration,
    ) -> Result<Vec<u32>> {
        let board = Board::new(self, &format!("{topic} roll"), members, Deadline::after(window));
        board.write(&Card::default())?;
        let mut absent = members.to_vec();
        let decision = loop {
            if let Some(decision) =
                board.ask("left", |key, timeout| self.store.get(key, timeout))?
            {
                break decision;
            }
            absent = board.absent(&absent)?;
            if absent.is_empty() || board.deadline.has_passed() {
                let left: Vec<_> = members.iter().filter(|rank| !absent.contains(rank)).collect();
                let left = serde_json::to_vec(&left).unwrap_or_default();
                break board
                    .ask("left", |key, timeout| self.store.set_if_absent(key, &left, timeout))?;
            }
            board.deadline.pause();
        };
        let left: Vec<u32> = serde_json::from_slice(&decision)
            .map_err(|error| RendezvousError::store(&self.place, error.into()))?;
        if left.contains(&self.rank) {
            Ok(left)
        } else {
            Err(RendezvousError::Excluded { members: left }.into())
        }
    }
}
