//! The torch tensors of a message that is being sent.

use pyo3::prelude::*;
use smallvec::SmallVec;
use tensorhop::raw::View;

use crate::arrays::policy::SendPolicy;
use crate::runtime::call::Call;
use crate::torch::exchange::{Exchange, is_only_alias};
use crate::torch::moving::{Mover, OldMemory, TorchTensor};

/// Its methods take all the message's views, and their owners: for a torch tensor, its storage.
#[derive(Default)]
pub struct TorchTensors<'py> {
    /// Given if there is any tensor.
    pub exchange: Option<&'static Exchange>,
    /// In the order of their views.
    tensors: SmallVec<[TorchTensor<'py>; 1]>,
    /// Freed only after the message is sent, so that its receiver need not wait for that.
    old_memory: OldMemory,
}

impl<'py> TorchTensors<'py> {
    /// Notes that the view with this index, which is the highest so far, is of `tensor`.
    #[inline]
    pub fn push(&mut self, exchange: &'static Exchange, index: usize, tensor: &Bound<'py, PyAny>) {
        self.exchange = Some(exchange);
        self.tensors.push(TorchTensor { index, tensor: tensor.clone() });
    }

    /// The indices of their views, rising.
    #[inline]
    pub fn indices(&self) -> impl Iterator<Item = usize> {
        self.tensors.iter().map(|tensor| tensor.index)
    }

    /// Whether one has no elements, on a storage that has some. PyTorch shares that storage too, and
    /// only pickle can send it along.
    pub fn has_empty_slice(&self, views: &[View], owners: &[Bound<'py, PyAny>]) -> PyResult<bool> {
        let Some(exchange) = self.exchange else { return Ok(false) };
        for index in self.indices().filter(|&index| views[index].layout.is_empty()) {
            if !exchange.range_of(&owners[index])?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Shares those that are not shared yet, and brings their views up to date. False if one must be
    /// left to PyTorch's own pickling.
    pub fn share(
        &mut self,
        call: &Call<'py>,
        views: &mut [View],
        owners: &[Bound<'py, PyAny>],
        policy: SendPolicy,
    ) -> PyResult<bool> {
        let is_private = |tensor: &&TorchTensor<'py>| {
            let (view, storage) = (&views[tensor.index], &owners[tensor.index]);
            !view.layout.is_empty()
                && view.shared_memory().is_none_or(|memory| is_only_alias(storage, &memory))
        };
        let private: SmallVec<[_; 2]> = self.tensors.iter().filter(is_private).collect();
        let Some(exchange) = self.exchange.filter(|_| !private.is_empty()) else { return Ok(true) };
        Mover { call, exchange, storages: owners, views, pinned: policy.pins_moved_tensors }
            .share(&private, &mut self.old_memory)
    }
}
