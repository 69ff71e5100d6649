//! Devices and their contexts. Between processes a device is its UUID, never its index.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::driver::{
    self, DESTROYED, Handle, NO_DEVICE, NOT_INITIALIZED, Uuid, attempt, call, status,
};
use super::guard;
use crate::error::{Error, Result};
use crate::sys::fork::Gate;

pub(crate) struct Gpu {
    pub(crate) index: u32,
    pub(super) handle: c_int,
    pub(crate) uuid: Uuid,
    /// The primary context's handle once it has been retained. A reset does not change it.
    primary: AtomicUsize,
    /// The id that it had when last asked.
    context_id: AtomicU64,
}

/// A primary context from its creation until `cudaDeviceReset`, which any library may call.
///
/// A reset destroys the context's allocations, events, kernels, opened loans and registrations of host
/// memory, and the driver may crash if given one afterwards. So each is kept with its context.
/// Memory from `cuMemMap` belongs to none, and survives.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub(super) gpu: &'static Gpu,
    pub(super) id: u64,
}

impl Context {
    pub(super) fn is_alive(self) -> bool {
        self.gpu.context_id() == Some(self.id)
    }

    /// `None` after its reset, or if it cannot be made current.
    pub(super) fn enter(self) -> Option<Current> {
        self.is_alive().then(|| Current::enter(self.gpu.primary.load(Relaxed)).ok()).flatten()
    }
}

static GPUS: OnceLock<Vec<Gpu>> = OnceLock::new();

/// The visible devices. This initialises the driver, but makes no context.
pub(super) fn gpus() -> Result<&'static [Gpu]> {
    driver::driver()?;
    if let Some(gpus) = GPUS.get() {
        return Ok(gpus);
    }
    guard::expect_init();
    let mut count = 0;
    // SAFETY: every pointer is to a local of the type that the driver writes.
    unsafe {
        match status!(cuInit(0))? {
            NO_DEVICE => {}
            NOT_INITIALIZED if guard::recognise_bad_fork() => return Err(Error::BadFork),
            other => {
                driver::check_status("cuInit", other).inspect_err(|_| guard::init_has_failed())?;
                call!(cuDeviceGetCount(&mut count))?;
            }
        }
        let gpus = (0..count).map(|index| {
            let (mut handle, mut uuid) = (0, [0; 16]);
            call!(cuDeviceGet(&mut handle, index))?;
            call!(cuDeviceGetUuid_v2(&mut uuid, handle))?;
            let (primary, context_id) = Default::default();
            Ok(Gpu { index: index as u32, handle, uuid, primary, context_id })
        });
        let gpus = gpus.collect::<Result<_>>()?;
        let _gate = Gate::enter();
        Ok(GPUS.get_or_init(|| gpus))
    }
}

/// How many there are, if this process or an ancestor has listed them.
pub(super) fn known_count() -> Option<usize> {
    GPUS.get().map(Vec::len)
}

fn visibility() -> String {
    match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(selection) => format!("CUDA_VISIBLE_DEVICES is {selection:?}"),
        Err(_) => "CUDA_VISIBLE_DEVICES is not set".into(),
    }
}

impl Gpu {
    pub(crate) fn at(index: u32) -> Result<&'static Self> {
        let gpus = gpus()?;
        gpus.get(index as usize).ok_or_else(|| {
            Error::Invalid(format!(
                "there is no CUDA device {index}: this process sees {} ({}). Use an index below \
                 tensorhop.cuda.device_count().",
                gpus.len(),
                visibility()
            ))
        })
    }

    pub(crate) fn with_uuid(uuid: Uuid) -> Result<&'static Self> {
        gpus()?.iter().find(|gpu| gpu.uuid == uuid).ok_or_else(|| {
            let hex = format!("{:032x}", u128::from_be_bytes(uuid));
            let name = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-");
            Error::Cuda(format!(
                "the tensor is on GPU-{name}, which this process cannot see ({}): make that \
                 device visible here, or send a CPU tensor",
                visibility()
            ))
        })
    }

    /// `None` if tensorhop has not retained a primary context, or that has been reset.
    fn context_id(&self) -> Option<u64> {
        let (context, mut id) = (Some(self.primary.load(Relaxed)).filter(|&it| it != 0)?, 0);
        // SAFETY: the handle is the driver's own, and it writes one integer.
        match unsafe { status!(cuCtxGetId(context, &mut id)) } {
            Ok(0) => {
                self.context_id.store(id, Relaxed);
                Some(id)
            }
            Ok(status) if DESTROYED.contains(&status) => None,
            // A context whose kernel has failed still exists.
            _ => Some(self.context_id.load(Relaxed)),
        }
    }

    /// Makes the primary context if there is none now.
    pub(super) fn context(&'static self) -> Result<Context> {
        if let Some(id) = self.context_id() {
            return Ok(Context { gpu: self, id });
        }
        let mut handle = 0;
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, self.handle))? };
        self.primary.store(handle, Relaxed);
        Ok(Context { gpu: self, id: self.context_id().unwrap_or_default() })
    }

    /// That context's handle.
    pub(super) fn primary(&'static self) -> Result<Handle> {
        self.context().map(|_| self.primary.load(Relaxed))
    }

    /// Whether any library in this process has a primary context here.
    pub(super) fn is_active(&self) -> bool {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the driver writes two integers.
        let known =
            unsafe { call!(cuDevicePrimaryCtxGetState(self.handle, &mut flags, &mut active)) };
        known.is_ok() && active != 0
    }

    pub(super) fn enter(&'static self) -> Result<Current> {
        Current::enter(self.primary()?)
    }

    /// Whether its kernels can be given access to the memory of `owner`.
    pub(super) fn can_reach(&self, owner: &Self) -> Result<bool> {
        let mut can = 0;
        // SAFETY: the driver writes one integer.
        let knows =
            unsafe { attempt!(cuDeviceCanAccessPeer(&mut can, self.handle, owner.handle))? };
        Ok(knows && can != 0)
    }

    /// All of its memory, if the driver says.
    pub(super) fn memory(&self) -> Option<u64> {
        let mut bytes = 0;
        // SAFETY: the driver writes one size.
        unsafe { call!(cuDeviceTotalMem_v2(&mut bytes, self.handle)).ok().map(|()| bytes as u64) }
    }

    /// Whether a kernel has failed so that the primary context will run nothing more.
    pub(super) fn has_failed(&'static self) -> bool {
        const THIS_THREADS_STREAM: Handle = 2;
        // SAFETY: every context has that stream.
        let ask = |_current| unsafe { status!(cuStreamQuery(THIS_THREADS_STREAM)) };
        self.is_active()
            && self.enter().and_then(ask).is_ok_and(|status| driver::FATAL.contains(&status))
    }

    /// The device for work that belongs to none: one that has a context already, if there is any.
    pub(super) fn any() -> Result<&'static Self> {
        let active = gpus()?.iter().find(|gpu| gpu.is_active());
        active.map_or_else(|| Self::at(current_device()?), Ok)
    }
}

/// While this lives a context is current, and the thread may make calls that would otherwise
/// invalidate another thread's graph capture. Dropping it restores the caller's context and mode.
pub(super) struct Current {
    capture_mode: u32,
    _this_thread: PhantomData<*const ()>,
}

impl Current {
    pub(super) fn enter(context: Handle) -> Result<Self> {
        let mut current = Self { capture_mode: 2, _this_thread: PhantomData }; // relaxed
        // SAFETY: the handle is the driver's own, and the mode is one integer.
        unsafe {
            if let Err(error) = call!(cuCtxPushCurrent_v2(context)) {
                std::mem::forget(current);
                return Err(error);
            }
            call!(cuThreadExchangeStreamCaptureMode(&mut current.capture_mode))?;
        }
        Ok(current)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: undoes `enter`, on the same thread.
        unsafe {
            let _ = call!(cuThreadExchangeStreamCaptureMode(&mut self.capture_mode));
            let _ = call!(cuCtxPopCurrent_v2(&mut 0));
        }
    }
}

fn current_context() -> Result<Handle> {
    let mut context = 0;
    // SAFETY: the driver writes one handle.
    unsafe { call!(cuCtxGetCurrent(&mut context)).map(|()| context) }
}

/// Lets this thread, for good, make calls that would otherwise invalidate another's graph capture.
pub(super) fn relax_capture_mode() {
    // SAFETY: the mode is one integer.
    let _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut 2)) };
}

/// Waits for the current context's work if it is a library's own, not a primary one.
pub(super) fn synchronise_foreign_context() -> Result<()> {
    let context = current_context()?;
    let is_primary = |gpu: &Gpu| gpu.primary.load(Relaxed) == context;
    if context == 0 || gpus()?.iter().any(is_primary) {
        return Ok(());
    }
    let gpu = Gpu::at(current_device()?)?;
    if gpu.is_active() && gpu.primary()? == context {
        return Ok(());
    }
    // SAFETY: takes no arguments.
    match unsafe { status!(cuCtxSynchronize())? } {
        status if DESTROYED.contains(&status) => Ok(()),
        status => driver::check_status("cuCtxSynchronize", status),
    }
}

/// The index of the calling thread's current device; 0 if it has chosen none.
pub fn current_device() -> Result<u32> {
    let first = Gpu::at(0)?;
    if current_context()? == 0 {
        return Ok(first.index);
    }
    let mut handle = 0;
    // SAFETY: the driver writes one integer.
    unsafe { call!(cuCtxGetDevice(&mut handle))? };
    Ok(gpus()?.iter().find(|gpu| gpu.handle == handle).unwrap_or(first).index)
}

/// Makes a device's primary context current on the calling thread, as `cudaSetDevice` does.
pub fn set_device(index: u32) -> Result<()> {
    let context = Gpu::at(index)?.primary()?;
    // SAFETY: the handle is the driver's own.
    unsafe { call!(cuCtxSetCurrent(context)) }
}

/// The devices on which any library has a primary context. Only those can have work.
pub(super) fn active() -> Result<Vec<&'static Gpu>> {
    Ok(gpus()?.iter().filter(|gpu| gpu.is_active()).collect())
}

/// Whether any library has a primary context that this process can use. Asking initialises nothing.
pub(super) fn has_context() -> bool {
    guard::is_usable_by_now() && gpus().is_ok_and(|gpus| gpus.iter().any(Gpu::is_active))
}

/// Whether tensorhop itself has used the driver.
#[inline]
pub(super) fn is_in_use() -> bool {
    GPUS.get().is_some()
}

/// Waits for all the work of every primary context that exists. One that has failed has none.
pub(super) fn synchronise_all() {
    for gpu in active().into_iter().flatten() {
        // SAFETY: takes no arguments.
        let _ = gpu.enter().and_then(|_current| unsafe { call!(cuCtxSynchronize()) });
    }
}
