//! Streams, events and captures.
//!
//! Work runs at once unless its stream is paused. So everything submitted to a context before some
//! time is complete exactly when none of its streams has been paused since before that time.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::abi::*;
use crate::context::Context;
use crate::entry::{BLOCKED, RESUMED, State, call, export};
use crate::os;

pub const PER_THREAD: usize = 2;
const MODE_GLOBAL: u32 = 0;
const MODE_THREAD_LOCAL: u32 = 1;
const MODE_RELAXED: u32 = 2;

thread_local!(static MODE: Cell<u32> = const { Cell::new(MODE_GLOBAL) });

pub struct Work {
    pub touches: Vec<Range<usize>>,
    pub run: Box<dyn FnOnce() + Send>,
}

#[derive(Default)]
pub struct Stream {
    pub paused_at: Option<usize>,
    pub queue: Vec<Work>,
    /// The thread that began the capture.
    pub captor: Option<i32>,
}

#[derive(Default)]
pub struct Streams {
    /// By context, handle and, for per-thread streams, thread.
    pub all: HashMap<(usize, usize, i32), Stream>,
    /// The error of each context that has failed.
    pub failures: HashMap<usize, Code>,
    created: HashMap<usize, Context>,
    /// The threads that are in [`State::drain`].
    draining: HashSet<i32>,
    /// Each event's context, and when it was last recorded.
    events: HashMap<usize, (Context, usize)>,
}

impl Streams {
    /// Drops a context's streams, with their work.
    pub fn forget(&mut self, context: usize) {
        self.all.retain(|key, _| key.0 != context);
        self.created.retain(|_, owner| owner.id != context);
        self.failures.remove(&context);
        RESUMED.notify_all();
    }

    fn of(&self, context: Context) -> impl Iterator<Item = &Stream> {
        self.all.iter().filter(move |(key, _)| key.0 == context.id).map(|(_, stream)| stream)
    }

    fn reached(&self, context: Context, time: usize) -> bool {
        self.of(context).all(|stream| stream.paused_at.is_none_or(|paused| paused > time))
    }
}

impl State {
    fn working_context(&mut self) -> Result<Context> {
        let context = self.context()?;
        self.streams.failures.get(&context.id).map_or(Ok(context), |&code| Err(code))
    }

    pub fn stream(&mut self, handle: usize) -> Result<&mut Stream> {
        let current = self.working_context()?;
        let key = match handle {
            0 | 1 => (current.id, 0, 0),
            PER_THREAD => (current.id, PER_THREAD, os::thread_id()),
            _ => {
                let owner = *self.streams.created.get(&handle).ok_or(INVALID_HANDLE)?;
                self.context_on(owner.device)?;
                (owner.id, handle, 0)
            }
        };
        Ok(self.streams.all.entry(key).or_default())
    }

    pub fn submit(&mut self, handle: usize, work: Work) -> Result {
        ensure(self.streams.draining.is_empty(), BLOCKED)?;
        match self.stream(handle)? {
            Stream { captor: Some(_), .. } => {}
            Stream { paused_at: Some(_), queue, .. } => queue.push(work),
            _ => (work.run)(),
        }
        Ok(())
    }

    pub fn synchronise(&mut self, handle: usize) -> Result {
        let now = self.now;
        let stream = self.stream(handle)?;
        if stream.captor.is_some() {
            return self.violation(STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
        }
        ensure(stream.paused_at.is_none_or(|paused| paused > now), BLOCKED)
    }

    pub fn synchronise_context(&mut self) -> Result {
        let context = self.working_context()?;
        self.check_no_capture(context)?;
        ensure(self.streams.reached(context, self.now), BLOCKED)
    }

    /// Waits for the context before `range` is taken away. Meanwhile no thread can submit anything.
    pub fn drain(&mut self, range: Range<usize>) -> Result {
        self.check_idle(range)?;
        let context = self.context()?;
        if !self.streams.reached(context, self.now) {
            self.streams.draining.insert(os::thread_id());
            return Err(BLOCKED);
        }
        if self.streams.draining.remove(&os::thread_id()) {
            RESUMED.notify_all();
        }
        Ok(())
    }

    /// Refuses to take `range` away from queued work.
    pub fn check_idle(&mut self, range: Range<usize>) -> Result {
        let queued = self.streams.all.values().flat_map(|stream| &stream.queue);
        if queued.flat_map(|work| &work.touches).any(|r| r.start < range.end && range.start < r.end)
        {
            return self.violation(NOT_PERMITTED, "queued work touches the memory");
        }
        Ok(())
    }

    /// Refuses a call that the thread's capture mode forbids during a capture.
    pub fn check_capture_mode(&mut self) -> Result {
        let mut captors = self.streams.all.values().filter_map(|stream| stream.captor);
        let mode = MODE.get();
        if captors.any(|t| mode == MODE_GLOBAL || mode == MODE_THREAD_LOCAL && t == os::thread_id())
        {
            return self.violation(STREAM_CAPTURE_UNSUPPORTED, "needs the relaxed capture mode");
        }
        Ok(())
    }

    fn check_no_capture(&mut self, context: Context) -> Result {
        if self.streams.of(context).any(|stream| stream.captor.is_some()) {
            return self.violation(STREAM_CAPTURE_UNSUPPORTED, "the context has a capture");
        }
        Ok(())
    }

    fn event(&mut self, handle: usize) -> Result<(Context, usize)> {
        self.working_context()?;
        let event = *self.streams.events.get(&handle).ok_or(INVALID_HANDLE)?;
        self.context_on(event.0.device)?;
        self.check_not_reset(event.0).map(|()| event)
    }
}

export! {
    fn cuStreamCreate(out: Ptr<usize>, flags: u32) = |s| {
        let (context, id) = (s.context()?, s.new_id());
        ensure(flags <= 1, INVALID_VALUE)?;
        s.streams.created.insert(id, context);
        out.set(id)
    };

    fn cuStreamIsCapturing(stream: usize, out: Ptr<u32>) = |s| {
        out.set(s.stream(stream)?.captor.is_some().into())
    };

    fn cuStreamQuery(stream: usize) = |s| ensure(s.stream(stream)?.paused_at.is_none(), NOT_READY);

    fn cuLaunchHostFunc(stream: usize, function: extern "C" fn(usize), data: usize) = |s| {
        s.submit(stream, Work { touches: Vec::new(), run: Box::new(move || function(data)) })
    };

    fn cuStreamSynchronize(stream: usize) = |s| s.synchronise(stream);

    fn cuThreadExchangeStreamCaptureMode(mode: Ptr<u32>) = |_| {
        ensure(mode.get()? <= MODE_RELAXED, INVALID_VALUE)?;
        mode.set(MODE.replace(mode.get()?))
    };

    fn cuCtxSynchronize() = State::synchronise_context;

    fn cuCtxRecordEvent(context: usize, event: usize) = |s| {
        let (owner, _) = s.event(event)?;
        ensure(s.contexts.contains_key(&context), INVALID_CONTEXT)?;
        ensure(owner.id == context, INVALID_HANDLE)?;
        s.check_no_capture(owner)?;
        ensure(s.streams.draining.is_empty(), BLOCKED)?;
        s.streams.events.insert(event, (owner, s.now));
        Ok(())
    };

    fn cuEventCreate(out: Ptr<usize>, flags: u32) = |s| {
        let (context, id) = (s.context()?, s.new_id());
        // INTERPROCESS (4) needs DISABLE_TIMING (2).
        ensure(matches!(flags, 0..=3 | 6 | 7), INVALID_VALUE)?;
        s.streams.events.insert(id, (context, 0));
        out.set(id)
    };

    fn cuEventQuery(event: usize) = |s| {
        let (context, recorded) = s.event(event)?;
        s.check_capture_mode()?;
        ensure(s.streams.reached(context, recorded), NOT_READY)
    };
}
