//! Contexts, and each thread's stack of them.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use crate::abi::*;
use crate::entry::{State, call, export};

#[derive(Clone, Copy)]
pub struct Context {
    pub id: usize,
    pub device: i32,
    /// What `cuCtxGetId` says, or `None` from a reset until it is retained again.
    pub life: Option<usize>,
}

fn stack<T>(body: impl FnOnce(&mut Vec<usize>) -> T) -> T {
    thread_local! {
        // Never dropped: exit handlers call the driver after thread-local destructors have run.
        static STACK: RefCell<ManuallyDrop<Vec<usize>>> = RefCell::default();
    }
    STACK.with_borrow_mut(|stack| body(stack))
}

impl State {
    pub fn current(&self) -> Option<Context> {
        stack(|stack| self.contexts.get(stack.last()?).copied())
    }

    /// The current context, for a call that needs one.
    pub fn context(&mut self) -> Result<Context> {
        match self.current() {
            Some(context) => context.life.map(|_| context).ok_or(CONTEXT_IS_DESTROYED),
            None => self.violation(INVALID_CONTEXT, "no context is current"),
        }
    }

    /// The current context, for a call that touches something on `device`.
    pub fn context_on(&mut self, device: i32) -> Result<Context> {
        let context = self.context()?;
        if context.device != device {
            let text = format!("touches device {device} from device {}", context.device);
            return self.violation(INVALID_CONTEXT, &text);
        }
        Ok(context)
    }

    /// Runs `body` with another context current.
    pub fn within<T>(&mut self, id: usize, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        ensure(self.contexts.contains_key(&id), INVALID_CONTEXT)?;
        stack(|stack| stack.push(id));
        let result = body(self);
        stack(Vec::pop);
        result
    }

    /// Refuses something that was made in `context`, if that has been reset since.
    pub fn check_not_reset(&mut self, context: Context) -> Result {
        if self.contexts[&context.id].life != context.life {
            return self.violation(INVALID_HANDLE, "a reset has destroyed it");
        }
        Ok(())
    }

    fn new_context(&mut self, device: i32) -> usize {
        let id = self.new_id();
        self.contexts.insert(id, Context { id, device, life: Some(id) });
        id
    }
}

export! {
    fn cuDevicePrimaryCtxRetain(out: Ptr<usize>, device: i32) = |s| {
        let id = s.device(device)?.primary.unwrap_or_else(|| s.new_context(device));
        s.device(device)?.primary = Some(id);
        let now = s.now;
        s.contexts.get_mut(&id).ok_or(UNKNOWN)?.life.get_or_insert(now);
        out.set(id)
    };

    fn cuDevicePrimaryCtxGetState(device: i32, flags: Ptr<u32>, active: Ptr<i32>) = |s| {
        let primary = s.device(device)?.primary;
        active.set(primary.is_some_and(|id| s.contexts[&id].life.is_some()).into())?;
        flags.set(0)
    };

    fn cuDevicePrimaryCtxReset_v2(device: i32) = |s| {
        let Some(id) = s.device(device)?.primary else { return Ok(()) };
        s.contexts.get_mut(&id).ok_or(UNKNOWN)?.life = None;
        s.streams.forget(id);
        s.memory.forget(id)
    };

    fn cuCtxGetId(id: usize, out: Ptr<usize>) = |s| {
        out.set(s.contexts.get(&id).ok_or(INVALID_CONTEXT)?.life.ok_or(CONTEXT_IS_DESTROYED)?)
    };

    fn cuCtxCreate_v2(out: Ptr<usize>, _flags: u32, device: i32) = |s| {
        s.device(device)?;
        let id = s.new_context(device);
        out.set(id).map(|()| stack(|stack| stack.push(id)))
    };

    fn cuCtxGetCurrent(out: Ptr<usize>) = |s| out.set(s.current().map_or(0, |context| context.id));

    fn cuCtxSetCurrent(id: usize) = |s| {
        ensure(id == 0 || s.contexts.contains_key(&id), INVALID_CONTEXT)?;
        stack(Vec::pop);
        stack(|stack| stack.extend((id != 0).then_some(id)));
        Ok(())
    };

    fn cuCtxPushCurrent_v2(id: usize) = |s| {
        ensure(s.contexts.contains_key(&id), INVALID_CONTEXT)?;
        stack(|stack| stack.push(id));
        Ok(())
    };

    fn cuCtxPopCurrent_v2(out: Ptr<usize>) = |s| {
        let id = s.current().map_or_else(|| s.context(), Ok)?.id;
        stack(Vec::pop);
        if out.is_null() { Ok(()) } else { out.set(id) }
    };

    fn cuCtxGetDevice(out: Ptr<i32>) = |s| {
        out.set(s.current().map_or_else(|| s.context(), Ok)?.device)
    };
}
