//! Counting devices through NVML, which leaves the process safe to fork.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_uint};

use libloading::Library;

/// The UUID of every GPU in the machine, as text. `None` without NVML.
fn installed() -> Option<Vec<String>> {
    type Handle = usize;
    // SAFETY: the signatures are those of `nvml.h`, and the buffer has the size that it asks for.
    unsafe {
        let library = std::mem::ManuallyDrop::new(Library::new("libnvidia-ml.so.1").ok()?);
        let init = library.get::<unsafe extern "C" fn() -> c_uint>("nvmlInit_v2").ok()?;
        let shutdown = library.get::<unsafe extern "C" fn() -> c_uint>("nvmlShutdown").ok()?;
        let count: libloading::Symbol<'_, unsafe extern "C" fn(*mut c_uint) -> c_uint> =
            library.get("nvmlDeviceGetCount_v2").ok()?;
        let handle: libloading::Symbol<'_, unsafe extern "C" fn(c_uint, *mut Handle) -> c_uint> =
            library.get("nvmlDeviceGetHandleByIndex_v2").ok()?;
        let uuid: libloading::Symbol<
            '_,
            unsafe extern "C" fn(Handle, *mut c_char, c_uint) -> c_uint,
        > = library.get("nvmlDeviceGetUUID").ok()?;
        (init() == 0).then_some(())?;
        let mut devices = 0;
        count(&mut devices);
        let named = (0..devices).filter_map(|index| {
            let (mut device, mut text) = (0, [0; 96]);
            let found = handle(index, &mut device) == 0 && uuid(device, text.as_mut_ptr(), 96) == 0;
            found.then(|| CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned())
        });
        let named = named.collect();
        shutdown();
        Some(named)
    }
}

/// How many of `installed` a value of `CUDA_VISIBLE_DEVICES` shows. The list ends at its first
/// invalid entry, and a repeated one voids it.
fn visible(installed: &[String], selection: &str) -> usize {
    let mut chosen = Vec::new();
    for entry in selection.split(',').map(str::trim) {
        let mut named = (0..installed.len()).filter(|&index| {
            entry.parse() == Ok(index)
                || entry.starts_with("GPU-") && installed[index].starts_with(entry)
        });
        match (named.next(), named.next()) {
            (Some(index), None) if chosen.contains(&index) => return 0,
            (Some(index), None) => chosen.push(index),
            _ => break,
        }
    }
    chosen.len()
}

/// `None` without NVML, or if MIG instances are selected: how many of those a process gets depends
/// on the driver's version, and on which GPUs they are parts of.
pub(super) fn device_count() -> Option<usize> {
    let installed = installed()?;
    Some(match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(selection) if selection.contains("MIG-") => return None,
        Ok(selection) => visible(&installed, &selection),
        Err(_) => installed.len(),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_selection_is_read_as_the_driver_reads_it() {
        let installed = ["GPU-aa11", "GPU-aa22", "GPU-bb33"].map(String::from);
        for (selection, count) in [
            ("", 0),
            ("2,0", 2),
            ("1, 2", 2),
            ("0,-1,1", 1),
            ("0,7,1", 1),
            ("1,1", 0),
            ("GPU-bb,GPU-aa2", 2),
            ("GPU-aa", 0),
        ] {
            assert_eq!(super::visible(&installed, selection), count, "{selection:?}");
        }
    }
}
