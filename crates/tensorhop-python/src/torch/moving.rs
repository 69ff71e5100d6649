//! Sharing the torch tensors of a message in place, as the drop-in does.
//!
//! The common cases are done here: a CPU tensor that alone uses its storage is moved, and a CUDA
//! one is lent. The adapter's Python does the rest, where old memory may have to be kept.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use pyo3::types::PyList;
use smallvec::SmallVec;
use tensorhop::raw::{self, Layout, Pinning, View};
use tensorhop::{DType, Device, Tensor};

use crate::runtime::cached::intern;
use crate::runtime::call::Call;
use crate::torch::exchange::{Exchange, contains};
use crate::torch::guard::Guard;
use crate::torch::reading::is_being_read;
use crate::torch::storage::Data;

/// The host memory that a moved tensor has left. Dropping it frees it.
pub struct Left {
    range: Range<usize>,
    _data: Data,
}

impl Drop for Left {
    fn drop(&mut self) {
        // SAFETY: `_data` owns these bytes, and frees them next.
        unsafe { raw::discard_before_free(self.range.clone()) };
    }
}

pub type OldMemory = SmallVec<[Left; 1]>;

/// A torch tensor of a message, with the index of its view and its storage.
pub struct TorchTensor<'py> {
    pub index: usize,
    pub tensor: Bound<'py, PyAny>,
}

/// Shares torch tensors of a message, which are plain and not yet shared.
pub struct Mover<'a, 'py> {
    pub call: &'a Call<'py>,
    pub exchange: &'a Exchange,
    pub storages: &'a [Bound<'py, PyAny>],
    pub views: &'a mut [View],
    pub pinned: bool,
}

impl<'py> Mover<'_, 'py> {
    /// Shares these, and brings their views up to date. False if one must be left to PyTorch's own
    /// pickling. A view whose storage another thread has moved stays as it is, for the send to notice.
    pub fn share(
        mut self,
        chosen: &[&TorchTensor<'py>],
        old_memory: &mut OldMemory,
    ) -> PyResult<bool> {
        let (py, lock) = (self.call.py, self.exchange.moving_lock(self.call.py));
        if lock.call_method1(intern!(py, "acquire"), (false,))?.is_truthy()? {
            let outcome = self.share_common_cases(chosen, old_memory);
            lock.call_method0(intern!(py, "release"))?;
            if outcome? == chosen.len() {
                return Ok(true);
            }
        }
        let range = |one: &&TorchTensor<'_>| self.exchange.range_of(&self.storages[one.index]);
        let before = chosen.iter().map(range).collect::<PyResult<Vec<_>>>()?;
        let users =
            PyList::new(py, chosen.iter().map(|one| (&self.storages[one.index], &one.tensor)))?;
        let arguments =
            (users, self.pinned, self.call.timeout.map(|timeout| timeout.as_secs_f64()));
        let all_shared =
            self.exchange.adapter(py).call_method1(intern!(py, "share_for_send"), arguments)?;
        for (one, before) in chosen.iter().zip(before) {
            let (now, view) = (range(one)?, &mut self.views[one.index]);
            if contains(&before, &view.range()) {
                view.address = now.start + (view.address - before.start);
            }
        }
        all_shared.is_truthy()
    }

    /// The tensor's whole storage as bytes, if that is one of the common cases.
    fn whole_storage(&self, one: &TorchTensor<'py>, allocator: usize) -> Option<View> {
        let (view, storage) = (&self.views[one.index], &self.storages[one.index]);
        let fields = self.exchange.fields(storage)?;
        let (address, size) = fields.plain_memory(allocator)?;
        let layout = Layout::contiguous(&[size], 1).ok()?;
        // A loan leaves the memory where it is, so other users do not matter.
        let can_leave = view.device != Device::Cpu
            // SAFETY: it is a torch tensor.
            || unsafe { fields.is_used_only_by(&one.tensor) } && !is_being_read(storage);
        (can_leave && contains(&fields.range(), &view.range())).then(|| View {
            address,
            dtype: DType::U8,
            layout,
            ..*view
        })
    }

    /// Puts the storage on `shared`, unless another thread has touched it since it was `whole`.
    fn install(
        &mut self,
        one: &TorchTensor<'py>,
        whole: &View,
        shared: &Tensor,
        allocator: usize,
    ) -> Option<Data> {
        self.whole_storage(one, allocator).filter(|now| now.range() == whole.range())?;
        let memory = Arc::clone(shared.parts().0);
        let view = &mut self.views[one.index];
        view.address = memory.address() + (view.address - whole.address);
        Some(self.exchange.fields(&self.storages[one.index])?.replace_data(memory))
    }

    /// Returns how many it shared.
    fn share_common_cases(
        &mut self,
        chosen: &[&TorchTensor<'py>],
        old_memory: &mut OldMemory,
    ) -> PyResult<usize> {
        let (call, storages, mut done) = (self.call, self.storages, 0);
        let (mut on_host, mut wholes) = (SmallVec::<[_; 2]>::new(), SmallVec::<[_; 1]>::new());
        for &one in chosen {
            let allocator = self.exchange.allocator(call.py, self.views[one.index].device)?;
            let Some(whole) = self.whole_storage(one, allocator) else { continue };
            if whole.device == Device::Cpu {
                on_host.push((one, allocator));
                wholes.push(whole);
                continue;
            }
            let owner = Arc::new(OnceLock::new());
            // SAFETY: the storage keeps the memory until `owner` takes it, and if that does not
            // come about, the loan ends before anybody has seen it.
            let lent = call
                .run(|deadline| unsafe { raw::lend(&whole, Box::new(owner.clone()), deadline) })?;
            if let Some(lent) = lent
                && let Some(data) = self.install(one, &whole, &lent, allocator)
            {
                let _ = owner.set(data);
                self.exchange.note_storage(lent.parts().0, &storages[one.index])?;
                done += 1;
            }
        }
        if !wholes.is_empty() {
            // Pinned memory has an allocator of its own, so none of these is pinned.
            let pinning = |_| if self.pinned { Pinning::ByReceiver } else { Pinning::No };
            let owners: SmallVec<[_; 2]> =
                on_host.iter().map(|(one, _)| storages[one.index].clone()).collect();
            let guard = Guard::new(call, &wholes, &owners, Some(self.exchange));
            let copies = guard.copy_to_shared(pinning)?;
            for (((one, allocator), whole), copy) in on_host.into_iter().zip(&wholes).zip(copies) {
                if let Some(data) = self.install(one, whole, &copy, allocator) {
                    old_memory.push(Left { range: whole.range(), _data: data });
                    self.exchange.note_storage(copy.parts().0, &storages[one.index])?;
                    done += 1;
                }
            }
        }
        Ok(done)
    }
}
