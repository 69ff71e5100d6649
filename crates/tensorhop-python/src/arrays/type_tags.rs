//! What the binding keeps in a tensor's type tag, and which frameworks were given a shared memory.

use std::sync::atomic::Ordering::Relaxed;

use tensorhop::Tensor;
use tensorhop::raw::{Memory, TypeTag, View};

/// A bit of a type tag's flags. If the tensor was copied, its receiver may be a program that knows
/// nothing of the heap, and must find it as pickle would have left it.
pub const PRIVATE: u8 = 2;
/// From this size on, bytes are worth a block of their own, and are used where they arrive. pickle,
/// too, writes such bytes apart from its frames.
pub const OWN_BLOCK_BYTES: usize = 64 << 10;
/// Numbers from `tensorhop._frameworks`, for tensors of no particular framework.
pub const UNSTATED: u8 = 0;
pub const GENERIC: u8 = 6;
pub const BUFFER: u8 = 7;

/// Notes that the program was given arrays of `framework` on shared memory.
pub fn note_built(memory: &Memory, framework: u8) {
    memory.built_as.fetch_or(1u8.unbounded_shl(framework.into()), Relaxed);
}

/// Whether a view is of an array from `empty` or `share`, or one that arrived by reference. Others
/// can lie in shared memory without the program having asked for it: `tensor.numpy()` does once the
/// tensor has been sent.
pub fn was_built_shared(view: &View, memory: &Memory) -> bool {
    let framework = view.type_tag.framework;
    framework == GENERIC || memory.built_as.load(Relaxed) & 1u8.unbounded_shl(framework.into()) != 0
}

/// Has an array arrive as pickle would bring it: a private and writable copy.
#[inline]
pub fn send_by_value(view: &mut View) {
    view.by_value = true;
    view.type_tag.flags &= !TypeTag::READ_ONLY;
}

/// Whether a tensor that went by value must be copied once more. A small one would keep its whole
/// block, and as pickle's does, it should own its memory.
pub fn needs_own_memory(tensor: &Tensor) -> bool {
    let (memory, layout, type_tag, _) = tensor.parts();
    type_tag.flags & PRIVATE != 0
        && !tensor.is_shared()
        && (layout.span() < OWN_BLOCK_BYTES as u64 || !memory.may_be_kept())
}
