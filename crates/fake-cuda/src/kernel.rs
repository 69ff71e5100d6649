//! Modules and launches. The only kernel is tensorhop's `gather`, whose effect is restated here.

use std::ptr;

use crate::abi::*;
use crate::entry::{State, call, export};
use crate::memory::{READ, READ_WRITE, span};
use crate::stream::Work;

const UNITS_PER_BLOCK: u64 = 1024;

/// One copy of a launch: where it goes, its unit's size, and where each unit comes from.
struct Copy {
    to: usize,
    unit: usize,
    sources: Vec<usize>,
}

impl Copy {
    fn parse(entry: u64, table: &[u64]) -> Self {
        let (record, axes) = (&table[(entry >> 32) as u16 as usize..], (entry >> 56) as usize);
        let source = |unit: u64| {
            let inner = record[4..4 + 2 * axes].chunks(2);
            let (rest, source) = inner.fold((unit, record[1]), |(rest, source), axis| {
                (rest / axis[0], source.wrapping_add((rest % axis[0]).wrapping_mul(axis[1])))
            });
            source.wrapping_add(rest.wrapping_mul(record[3])) as usize
        };
        let (to, unit) = (record[0] as usize, 1 << (entry >> 48) as u8);
        Self { to, unit, sources: (0..record[2]).map(source).collect() }
    }
}

impl State {
    /// A module or a function is what `cuCtxGetId` says of its context.
    fn check_own(&mut self, handle: usize) -> Result {
        if self.context()?.life != Some(handle) {
            return self.violation(INVALID_HANDLE, "the module is of another context");
        }
        Ok(())
    }
}

export! {
    fn cuModuleLoadData(out: Ptr<usize>, image: Ptr<u8>) = |s| {
        ensure(image.text()?.contains(".entry gather("), INVALID_VALUE)?;
        s.synchronise_context()?;
        out.set(s.context()?.life.ok_or(UNKNOWN)?)
    };

    fn cuModuleGetFunction(out: Ptr<usize>, module: usize, name: Ptr<u8>) = |s| {
        ensure(name.text()? == "gather", INVALID_VALUE)?;
        s.check_own(module).and_then(|()| out.set(module))
    };

    fn cuLaunchKernel(
        function: usize,
        blocks: u32,
        _grid_y: u32,
        _grid_z: u32,
        threads: u32,
        _block_y: u32,
        _block_z: u32,
        _shared_bytes: u32,
        stream: usize,
        arguments: Ptr<Ptr<u32>>,
    ) = |s| {
        s.check_own(function)?;
        let (halves, count) = (arguments.at(0)?, arguments.at(1)?.get()?);
        let word =
            |at: usize| Ok(u64::from(halves.at(2 * at)?) | u64::from(halves.at(2 * at + 1)?) << 32);
        let table = (0..510).map(word).collect::<Result<Vec<_>>>()?;
        let (mut copies, mut touches, mut next_block) = (Vec::new(), Vec::new(), 0);
        for &entry in &table[..count as usize] {
            let copy = Copy::parse(entry, &table);
            if entry as u32 != next_block || copy.unit > 16 {
                return s.violation(INVALID_VALUE, "the table is malformed");
            }
            if copy.sources.iter().chain([&copy.to]).any(|address| address % copy.unit != 0) {
                return s.violation(ILLEGAL_ADDRESS, "a unit is misaligned");
            }
            next_block += (copy.sources.len() as u64).div_ceil(UNITS_PER_BLOCK) as u32;
            // A kernel, unlike a copy of the driver's, may run from one allocation into the next.
            let ends = [copy.sources.iter().min(), copy.sources.iter().max()];
            for &source in ends.into_iter().flatten() {
                touches.push(s.accessible(span(source, copy.unit)?, READ)?);
            }
            touches.push(s.accessible(span(copy.to, copy.unit * copy.sources.len())?, READ_WRITE)?);
            copies.push(copy);
        }
        if (blocks, threads) != (next_block, 256) {
            return s.violation(INVALID_VALUE, "the grid does not suit the table");
        }
        let run = move || {
            for Copy { to, unit, sources } in copies {
                for (to, from) in (to..).step_by(unit).zip(sources) {
                    // SAFETY: the target and the ends of the source were checked.
                    unsafe { ptr::copy(from as *const u8, to as *mut u8, unit) };
                }
            }
        };
        s.submit(stream, Work { touches, run: Box::new(run) })
    };
}
