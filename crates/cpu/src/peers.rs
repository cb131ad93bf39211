//! How ranks exchange their parts of a tensor: through memory that they share, or else in messages.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use ops::{ProcessGroup, Result};

use crate::memory::{Mapping, Tensor};
use crate::pool::{Backoff, Padded};

/// Once the link has failed, the ranks finish their step with wrong numbers, and cannot submit it.
pub struct Peers {
    pub link: Arc<dyn ProcessGroup>,
    pub tables: Option<Arc<Tables>>,
}

pub struct Tables {
    /// Used in turn, so that one barrier is enough for an exchange.
    tables: [Mapping; 2],
    arrivals: Padded<AtomicUsize>,
}

impl Tables {
    pub fn new(largest_tensor: u64) -> Result<Self> {
        let table = || Mapping::new(largest_tensor as usize);
        Ok(Self {
            tables: [table()?, table()?],
            arrivals: Padded::default(),
        })
    }
}

impl Peers {
    fn is_abandoned(&self) -> bool {
        self.link.check().is_err()
    }

    /// A message has, for each row, the start and end of the rank's columns and then their values.
    fn exchange_by_messages(&self, tensor: &mut Tensor, owned: impl Fn(usize) -> Range<usize>) {
        let mut message =
            Vec::with_capacity((0..tensor.rows).map(|row| 8 + 4 * owned(row).len()).sum());
        for (row, owned) in (0..tensor.rows).map(|row| (row, owned(row))) {
            message.extend_from_slice(cast_slice(&[owned.start as u32, owned.end as u32]));
            message.extend_from_slice(cast_slice(&tensor.row(row)[owned]));
        }
        let messages = self.link.all_gather(message).unwrap_or_default();
        for (_, message) in messages
            .iter()
            .enumerate()
            .filter(|&(rank, _)| rank != self.link.rank().index)
        {
            (0..tensor.rows).fold(&message[..], |rest, row| {
                let [start, end] =
                    pod_read_unaligned::<[u32; 2]>(&rest[..8]).map(|column| column as usize);
                let (values, rest) = rest[8..].split_at(4 * (end - start));
                cast_slice_mut(&mut tensor.row_mut(row)[start..end]).copy_from_slice(values);
                rest
            });
        }
    }

    /// Gives every rank the whole tensor, of which each has computed the columns that its `owned`
    /// gives for a row.
    ///
    /// # Safety Every rank must call this with `round` 0, 1, 2 and so on, and in one round no two
    /// may own the same element.
    pub(crate) unsafe fn exchange(
        &self,
        round: usize,
        tensor: &mut Tensor,
        owned: impl Fn(usize) -> Range<usize>,
    ) {
        let Some(Tables { tables, arrivals }) = self.tables.as_deref() else {
            return self.exchange_by_messages(tensor, owned);
        };
        let table = &tables[round % 2];
        let columns = tensor.columns;
        let count = self.link.rank().count;
        assert!(tensor.rows * columns * size_of::<f32>() <= table.len());
        let table = table.pointer().cast::<f32>();
        if self.is_abandoned() {
            return;
        }
        for row in 0..tensor.rows {
            let owned = owned(row);
            let values = tensor.row(row);
            let values = &values[owned.clone()];
            // SAFETY: in bounds and this rank's alone. All ranks finished reading this table before
            // the last barrier.
            unsafe {
                table
                    .add(row * columns + owned.start)
                    .copy_from_nonoverlapping(values.as_ptr(), values.len())
            };
        }
        arrivals.0.fetch_add(1, SeqCst);
        let mut backoff = Backoff::default();
        while arrivals.0.load(SeqCst) < (round + 1) * count {
            if backoff.wait() && self.is_abandoned() {
                return;
            }
        }
        for row in 0..tensor.rows {
            // SAFETY: in bounds, and nobody writes to this table until after the next barrier.
            tensor.row_mut(row).copy_from_slice(unsafe {
                std::slice::from_raw_parts(table.add(row * columns), columns)
            });
        }
    }
}
