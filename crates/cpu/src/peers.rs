//! How the ranks of one process exchange their parts of a tensor.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use ops::{Failure, Result};

use crate::memory::{Mapping, Tensor};
use crate::pool::{Backoff, Padded};

pub struct Peers {
    count: usize,
    /// Two tables, used in turn, so that one barrier is enough for an exchange.
    tables: [Mapping; 2],
    arrivals: Padded<AtomicUsize>,
    /// Releases the ranks for good. They finish their step with wrong numbers, and fail to submit it.
    pub(crate) failure: Arc<Failure>,
}

impl Peers {
    pub fn new(count: usize, largest_tensor: u64, failure: Arc<Failure>) -> Result<Self> {
        let table = || Mapping::new(largest_tensor as usize);
        Ok(Self { count, tables: [table()?, table()?], arrivals: Padded::default(), failure })
    }

    fn is_abandoned(&self) -> bool {
        self.failure.check().is_err()
    }

    /// Gives every rank the whole tensor, of which each has computed the columns that its `owned` gives for a row.
    ///
    /// # Safety
    /// Every rank must call this with `round` 0, 1, 2 and so on, and in one round no two may own the same element.
    pub(crate) unsafe fn exchange(&self, round: usize, tensor: &mut Tensor, owned: impl Fn(usize) -> Range<usize>) {
        let (table, columns) = (&self.tables[round % 2], tensor.columns);
        assert!(tensor.rows * columns * size_of::<f32>() <= table.len());
        let table = table.pointer().cast::<f32>();
        if self.is_abandoned() {
            return;
        }
        for row in 0..tensor.rows {
            let (owned, values) = (owned(row), tensor.row(row));
            let values = &values[owned.clone()];
            // SAFETY: in bounds and this rank's alone. All ranks finished reading this table before the last barrier.
            unsafe { table.add(row * columns + owned.start).copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        }
        self.arrivals.0.fetch_add(1, SeqCst);
        let mut backoff = Backoff::default();
        while self.arrivals.0.load(SeqCst) < (round + 1) * self.count {
            if backoff.wait() && self.is_abandoned() {
                return;
            }
        }
        for row in 0..tensor.rows {
            // SAFETY: in bounds, and nobody writes to this table until after the next barrier.
            tensor
                .row_mut(row)
                .copy_from_slice(unsafe { std::slice::from_raw_parts(table.add(row * columns), columns) });
        }
    }
}
