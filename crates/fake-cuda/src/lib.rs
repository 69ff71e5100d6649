//! A fake NVIDIA driver, **for tests only**. It imitates tensorhop's one kernel, and its timings mean nothing.
//!
//! Symlink the library as `libcuda.so.1`, and copy it as `libnvidia-ml.so.1`, into a folder on
//! `LD_LIBRARY_PATH`. It has two devices. Their memory is host memory, so a test can read a device
//! pointer directly. Each allocation keeps one `memfd` open until it is freed, or released and unmapped.
//!
//! | variable | meaning |
//! |---|---|
//! | `CUDA_VISIBLE_DEVICES` | Indices, UUIDs or UUID prefixes, read by `cuInit`. NVML ignores it. |
//! | `FAKE_CUDA_PEERS` | 1 if the devices can reach each other's memory; 0 by default, as on most GeForce machines. |
//! | `FAKE_CUDA_MEMORY` | Bytes that a process may allocate on each device; 1 GiB by default. |
//! | `FAKE_CUDA_VERSION` | What `cuDriverGetVersion` says; 13000 by default. |
//! | `FAKE_CUDA_UNSUPPORTED` | Functions, between commas, that answer `NOT_SUPPORTED`. |
//! | `FAKE_CUDA_LOG` | A file that gets `pid function device code` as each call returns, and `pid VIOLATION text`. `device` is that of the context current on entry, or `-`. |
//!
//! | control | effect |
//! |---|---|
//! | `int fakeStreamPause(CUstream)` | Acts as a long kernel: work queues up, events stay pending, synchronising blocks. |
//! | `int fakeStreamResume(CUstream)` | Runs the queued work. Stream 2 means every thread's own stream. |
//! | `int fakeStreamSetCapturing(CUstream, int on)` | Starts or ends a capture. Captured work never runs. |
//! | `int fakeFailNext(const char *function, int code)` | The next call returns `code` and does nothing. Repeat it to fail several. |
//! | `int fakeFailContext(int code)` | As after a fault: the current context drops its queued work, and its streams and events answer `code` for good. |
//! | `int fakeRefusePeers(int on)` | While on, `cuMemSetAccess` fails for any device but the memory's own. |
//! | `uint64_t fakeCallCount(const char *function)` | Calls so far, failed ones included. |
//! | `uint64_t fakeViolations(void)` | Violations so far. |
//! | `uint64_t fakeBytesMapped(int device)` | Bytes now mapped by `cuMemMap`, `cuMemAlloc` and `cuIpcOpenMemHandle`. |
//!
//! Streams are those of the current context, and never wait for each other. Functions go by their
//! exported names, `_v2` included. Counts start at zero in each process, forked children too.
//!
//! As on a real GPU, `cuIpcCloseMemHandle` and `cuMemHostUnregister` wait for all of the context's
//! streams, and meanwhile other threads can neither queue work nor record an event.
//!
//! Also as on a real one, a copy into read-only memory is refused, what was imported cannot be exported
//! again, and a reset destroys all that a primary context has but its `cuMemMap` memory. Between two
//! devices, such memory takes `cuMemcpyPeerAsync` unless the current one has been given access to it.
//!
//! An older driver lacks some functions. To play one, `tests/support/drivers.py` hides their symbols
//! in a copy of the library.
//!
//! # Violations
//!
//! The fake is stricter than the real driver. These calls fail, change nothing and are recorded:
//!
//! - any call in the fork of an initialised process (`cuInit` and `cuDeviceGetCount` only fail);
//! - a call on memory, a stream or an event with no context current, or one of another device
//!   (`cuPointerGetAttributes` needs none; portable host memory belongs to every device);
//! - a call on an event or a kernel that a reset has destroyed;
//! - a copy, fill or write outside mapped, accessible memory;
//! - freeing, unmapping, closing or unregistering memory that queued work still touches;
//! - `cuCtxRecordEvent`, or synchronising, on what is being captured;
//! - `cuEventQuery`, `cuMemAlloc` or `cuMemFree` during a capture that the thread's mode heeds.

#![allow(non_snake_case)]

mod abi;
mod context;
mod control;
mod copy;
mod device;
mod entry;
mod ipc;
mod kernel;
mod memory;
mod nvml;
mod os;
mod stream;
mod vmm;
