//! The functions that only tests call. The crate's documentation describes them.

use crate::abi::*;
use crate::entry::{RESUMED, State, control, export};
use crate::memory::Kind;
use crate::os;
use crate::stream::{PER_THREAD, Stream};

fn call(name: &'static str, body: impl FnOnce(&mut State) -> Result) -> Code {
    control(name, body).err().unwrap_or(0)
}

fn resume(stream: &mut Stream) {
    stream.paused_at = None;
    stream.queue.drain(..).for_each(|work| (work.run)());
    RESUMED.notify_all();
}

export! {
    fn fakeStreamPause(stream: usize) = |s| {
        let now = s.new_id();
        s.stream(stream).map(|stream| _ = stream.paused_at.get_or_insert(now))
    };

    fn fakeStreamResume(stream: usize) = |s| {
        if stream != PER_THREAD {
            return s.stream(stream).map(resume);
        }
        // A thread that waits for its own stream cannot resume it, and no other can name it.
        let context = s.context()?.id;
        let own = s.streams.all.iter_mut().filter(|(key, _)| (key.0, key.1) == (context, stream));
        own.for_each(|(_, stream)| resume(stream));
        Ok(())
    };

    fn fakeStreamSetCapturing(stream: usize, on: i32) = |s| {
        s.stream(stream).map(|stream| stream.captor = (on != 0).then(os::thread_id))
    };

    fn fakeFailNext(function: Ptr<u8>, code: Code) = |s| {
        ensure(code > 0, INVALID_VALUE)?;
        s.faults.entry(function.text()?).or_default().push_back(code);
        Ok(())
    };

    fn fakeFailContext(code: Code) = |s| {
        ensure(code > 0, INVALID_VALUE)?;
        let context = s.context()?.id;
        s.streams.all.retain(|key, _| key.0 != context);
        s.streams.failures.insert(context, code);
        RESUMED.notify_all();
        Ok(())
    };

    fn fakeRefusePeers(on: i32) = |s| {
        s.refuses_peers = on != 0;
        Ok(())
    };
}

#[unsafe(no_mangle)]
extern "C" fn fakeCallCount(function: Ptr<u8>) -> u64 {
    let count = |s: &mut State| Ok(s.calls.get(function.text()?.as_str()).copied().unwrap_or(0));
    control("fakeCallCount", count).unwrap_or(u64::MAX)
}

#[unsafe(no_mangle)]
extern "C" fn fakeViolations() -> u64 {
    control("fakeViolations", |s| Ok(s.violations)).unwrap_or(u64::MAX)
}

#[unsafe(no_mangle)]
extern "C" fn fakeBytesMapped(device: i32) -> u64 {
    let sum = |s: &mut State| {
        let regions = s.memory.regions.values().filter(|r| !matches!(r.kind, Kind::Host { .. }));
        Ok(regions.filter(|r| r.context.device == device).map(|r| r.range.len() as u64).sum())
    };
    control("fakeBytesMapped", sum).unwrap_or(u64::MAX)
}
