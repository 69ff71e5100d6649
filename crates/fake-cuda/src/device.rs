//! Initialisation, and which devices a process sees.

use std::sync::atomic::Ordering::SeqCst;

use crate::abi::*;
use crate::entry::{INITIALISED, State, call, export};

/// The devices in the machine.
pub const INSTALLED: u8 = 2;

pub struct Device {
    /// Its index in the machine, which is the same in every process.
    pub physical: u8,
    pub capacity: usize,
    /// The handle of its primary context, which stays the same after a reset.
    pub primary: Option<usize>,
}

fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok()?.parse().ok()
}

pub fn are_peers() -> bool {
    setting("FAKE_CUDA_PEERS") == Some(1)
}

/// Devices differ in the first group, so that short prefixes can tell them apart.
fn uuid(physical: u8) -> [u8; 16] {
    [0xfa, physical, 0xc0, 0xda, 0, 0, 0x40, 0, 0x80, 0, 0, 0, 0, 0, 0, physical]
}

pub fn uuid_text(physical: u8) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid(physical)));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// The list ends at the first entry that does not name exactly one device.
fn visible() -> Vec<u8> {
    let all = 0..INSTALLED;
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else { return all.collect() };
    let find = |entry: &str| {
        let by_uuid = |i| entry.starts_with("GPU-") && uuid_text(i).starts_with(entry);
        // Each device also passes for a MIG instance with the same number.
        let as_mig = |i| entry.strip_prefix("MIG-") == uuid_text(i).strip_prefix("GPU-");
        let mut named = all.clone().filter(|&i| entry.parse() == Ok(i) || by_uuid(i) || as_mig(i));
        named.next().filter(|_| named.next().is_none())
    };
    list.split(',').map(str::trim).map_while(find).collect()
}

impl State {
    pub fn device(&mut self, ordinal: i32) -> Result<&mut Device> {
        self.devices.get_mut(ordinal as usize).ok_or(INVALID_DEVICE)
    }

    pub fn ordinal(&self, physical: u8) -> Result<i32> {
        let position = self.devices.iter().position(|device| device.physical == physical);
        Ok(position.ok_or(INVALID_DEVICE)? as i32)
    }
}

export! {
    fn cuInit(flags: u32) = |s| {
        ensure(flags == 0, INVALID_VALUE)?;
        if s.devices.is_empty() {
            let list = visible();
            ensure(!list.is_empty(), NO_DEVICE)?;
            ensure((1..list.len()).all(|i| !list[..i].contains(&list[i])), INVALID_DEVICE)?;
            let capacity = setting("FAKE_CUDA_MEMORY").unwrap_or(1 << 30);
            let device = |physical| Device { physical, capacity, primary: None };
            s.devices = list.into_iter().map(device).collect();
            INITIALISED.store(true, SeqCst);
        }
        Ok(())
    };

    fn cuDriverGetVersion(out: Ptr<i32>) = |_| {
        out.set(setting("FAKE_CUDA_VERSION").unwrap_or(13000))
    };

    fn cuGetErrorName(code: Code, out: Ptr<*const u8>) = |_| {
        let name = error_name(code);
        out.set(name.map_or(std::ptr::null(), str::as_ptr))?;
        ensure(name.is_some(), INVALID_VALUE)
    };

    fn cuDeviceGetCount(out: Ptr<i32>) = |s| out.set(s.devices.len() as i32);

    fn cuDeviceGet(out: Ptr<i32>, ordinal: i32) = |s| {
        s.device(ordinal).and_then(|_| out.set(ordinal))
    };

    fn cuDeviceGetUuid_v2(out: Ptr<[u8; 16]>, device: i32) = |s| {
        out.set(uuid(s.device(device)?.physical))
    };

    fn cuDeviceCanAccessPeer(out: Ptr<i32>, device: i32, peer: i32) = |s| {
        s.device(device)?;
        s.device(peer)?;
        out.set((device != peer && are_peers()).into())
    };

    fn cuDeviceGetName(out: Ptr<u8>, len: i32, device: i32) = |s| {
        ensure(len > 0, INVALID_VALUE)?;
        let mut name = format!("Fake GPU {}", s.device(device)?.physical);
        name.truncate(len as usize - 1);
        out.fill((name + "\0").as_bytes())
    };
}
