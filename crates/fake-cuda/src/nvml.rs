//! Enough of NVML to list the machine's devices. It works after a fork, and leaves CUDA alone.

use crate::abi::{Code, Ptr, Result, ensure};
use crate::device::{INSTALLED, uuid_text};
use crate::entry::{State, export, logged};

const UNINITIALIZED: Code = 1;
const INVALID_ARGUMENT: Code = 2;
const INSUFFICIENT_SIZE: Code = 7;

fn call(name: &'static str, mut body: impl FnMut(&mut State) -> Result) -> Code {
    let is_init = name == "nvmlInit_v2";
    logged(name, |s| if is_init || s.nvml_users > 0 { body(s) } else { Err(UNINITIALIZED) })
}

export! {
    fn nvmlInit_v2() = |s| {
        s.nvml_users += 1;
        Ok(())
    };

    fn nvmlShutdown() = |s| {
        s.nvml_users -= 1;
        Ok(())
    };

    fn nvmlDeviceGetCount_v2(out: Ptr<u32>) = |_| {
        out.set(INSTALLED.into()).or(Err(INVALID_ARGUMENT))
    };

    /// A handle is the index plus one.
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: Ptr<usize>) = |_| {
        ensure(index < INSTALLED.into(), INVALID_ARGUMENT)?;
        out.set(index as usize + 1).or(Err(INVALID_ARGUMENT))
    };

    fn nvmlDeviceGetUUID(handle: usize, out: Ptr<u8>, len: u32) = |_| {
        ensure((1..=INSTALLED.into()).contains(&handle), INVALID_ARGUMENT)?;
        let text = uuid_text(handle as u8 - 1) + "\0";
        ensure(text.len() <= len as usize, INSUFFICIENT_SIZE)?;
        out.fill(text.as_bytes()).or(Err(INVALID_ARGUMENT))
    };
}
