//! Dividing a communicator.
//!
//! The ranks swap colours and ids by collectives, and form the parts afresh. `ncclCommSplit` would
//! tie a part's fate to its parent's, or else could not be interrupted.

use gpu_core::Stream;

use crate::plan::Plan;
use crate::scratch::{PART, Scratch};
use crate::shared::lock;
use crate::submit::{Item, submit};
use crate::{Communicator, Error, OperationKind, Result, UniqueId};

impl Communicator {
    /// Makes one new communicator of the ranks that give each `color`, ordered by `key` and then by
    /// their rank here. A rank that gives `None` joins none. Every rank must call this, and it
    /// blocks until they have.
    ///
    /// A part takes its options from this one, and fails or shuts down by itself.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        self.check()?;
        let who = &self.shared().who;
        let scratch = self.shared().scratch.upgrade().ok_or(Error::Closed)?;
        let stream = lock(&scratch.stream);

        let wish = [color.map_or(-1, i64::from), key];
        let wishes = self.swap(&scratch, &stream, bytemuck::bytes_of(&wish))?;
        let wishes = wishes.chunks(PART).map(|part| bytemuck::pod_read_unaligned(&part[..16]));
        let mut part: Vec<([i64; 2], u32)> = wishes.zip(0..).collect();
        part.retain(|(other, _)| color.is_some() && other[0] == wish[0]);
        part.sort_unstable();
        let position = part.iter().position(|&(_, rank)| rank == self.rank());

        let id = (position == Some(0)).then(|| UniqueId::new(&who.device)).transpose();
        // The others are about to wait for this rank, whose next collective must not meet theirs.
        let id = id.inspect_err(|_| self.abort())?;
        let ids = self.swap(&scratch, &stream, id.as_ref().map_or(&[], |id| id.as_bytes()))?;
        drop(stream);

        let Some(position) = position else { return Ok(None) };
        let id = UniqueId::from_bytes(&ids[part[0].1 as usize * PART..][..PART])?;
        let members = part.iter().map(|&(_, rank)| who.members[rank as usize]).collect();
        let options = who.options.clone().name(format!("{}/{}", self.name(), wish[0]));
        let forming =
            options.start(id, position as u32, members, &who.device, options.join_deadline());
        forming?.finish().map(Some)
    }

    /// Gives every rank's bytes, each padded to a [`PART`]. A failure leaves the ranks out of step.
    fn swap(&self, scratch: &Scratch, stream: &Stream, own: &[u8]) -> Result<Vec<u8>> {
        let swapped = (|| {
            let mut table = vec![0; PART * self.size() as usize];
            table[PART * self.rank() as usize..][..own.len()].copy_from_slice(own);
            let table = scratch.copy(table, false, stream)?;
            let plan = Plan::new::<u8>(OperationKind::Split, self.shared().who.place, PART);
            submit(&mut [Item::new(self, plan.on_scratch(scratch.table()), stream)?])?
                .synchronize()?;
            scratch.copy(table, true, stream)
        })();
        swapped.map_err(|error| self.shared().fail((&error).into()))
    }
}
