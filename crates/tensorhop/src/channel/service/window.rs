//! How many calls a pool sends ahead of its workers: as many as a pipe holds, and one more.
//!
//! Programs depend on that both ways. A small task is pickled soon after it is submitted, however busy
//! the workers are. And `imap` reads large items no faster than its workers take them.

use std::collections::VecDeque;

/// The sizes of the latest calls, as far back as all of them would fit in the pipe.
#[derive(Default)]
pub struct Window {
    sizes: VecDeque<u64>,
    total: u64,
}

impl Window {
    /// Twice what a pipe holds, since the sizes are estimates and too few calls could hang a program.
    pub const BYTES: u64 = 128 << 10;

    /// Notes a call that has been sent.
    pub fn add(&mut self, bytes: u64) {
        self.sizes.push_back(bytes);
        self.total += bytes;
        while self.total > Self::BYTES {
            self.total -= self.sizes.pop_front().unwrap_or(self.total);
        }
    }

    /// The next call may be made while no more than this many wait.
    pub fn most_waiting(&self) -> u32 {
        self.sizes.len() as u32
    }
}
