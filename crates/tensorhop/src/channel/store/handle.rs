//! A process's handle on a store of messages in any form.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;

use super::change::Change;
use super::claim::Claim;
use super::entry::{Entry, Key};
use super::layout::{self, ENTRY, EntryBody, StoreState};
use super::pins::{self, Kept, Pins};
use crate::channel::base::{Channel, ChannelKind, ChannelType};
use crate::cuda;
use crate::deadline::Deadline;
use crate::error::{During, Error, Result, bytes};
use crate::heap::layout::BlockId;
use crate::heap::{BATCH, Hold};
use crate::message::body::malformed;
use crate::message::header::Header;
use crate::message::open::{self, Audience, Contents, Delivery};
use crate::message::seal::{self, Draft, SealOptions};
use crate::sys;
use crate::tensor::memory::Device;
use crate::tensor::view::TypeTag;

/// A tensor of a value up to this size keeps the whole value. In a larger one, each has a hold.
const PLAIN_BYTES: u64 = 16 << 20;

/// What the heap needs for the smallest value and its records, apart from the key.
const LEAST_BYTES: u64 = 384;

/// How a store behaves.
#[derive(Clone, Copy, Default)]
pub struct StoreOptions {
    /// 0 is no limit.
    pub maxbytes: u64,
    /// Past that, values that were not read lately make room.
    pub evicts: bool,
}

/// A store. Its keys are tokens of a body.
pub struct Store {
    pins: Arc<Pins>,
    /// What it has in common with other channels.
    pub channel: Channel,
}

/// How far a listing of a store's keys has got. It knows each key by the put that brought it.
#[derive(Clone, Default)]
pub struct Listing {
    /// The store's count of puts when the listing began.
    puts: Option<u64>,
    given: Vec<u64>,
    /// Whether no key is left to fetch.
    pub is_complete: bool,
}

/// A value, which stays as it is whatever happens to its key.
pub struct Stored {
    pins: Arc<Pins>,
    entry: Arc<Kept>,
}

impl Stored {
    /// Checks the value and maps its tensors. Those on the host are private memory.
    #[inline]
    pub fn open(&self, deadline: &Deadline<'_>) -> Result<Contents> {
        let (heap, index) = (&self.pins.heap, self.entry.id.index());
        let read =
            |entry: Entry<'_>| (entry.body().message.get(), entry.body().is_plain.get() != 0);
        let (message, is_plain) = read(Entry::at(heap, index)?);
        if is_plain {
            return open::open_kept(heap, message, &self.entry);
        }
        cuda::upkeep::during_call();
        let message = heap.hold_by_id(BlockId::of(message, heap.block(message)?), deadline)?;
        let message = message.ok_or_else(malformed)?;
        Delivery::new(message, Header::default(), Audience::Stored).open(deadline)
    }
}

impl ChannelType for Store {
    const KIND: ChannelKind = ChannelKind::Store;
    type Options = StoreOptions;

    fn check(options: StoreOptions) -> Result<()> {
        if options.evicts && options.maxbytes == 0 {
            return Err(Error::Invalid("a store that evicts needs a maxbytes".into()));
        }
        Ok(())
    }

    fn make(options: StoreOptions, deadline: &Deadline<'_>) -> Result<Channel> {
        let channel = Channel::make::<StoreState>(Self::KIND, deadline)?;
        let state = layout::state(channel.hold())?;
        channel.settings().maxbytes.init(options.maxbytes);
        state.evicts.init(options.evicts.into());
        state.index.0.seed.init(sys::random().during("draw a random number")?);
        Ok(channel)
    }

    fn new(channel: Channel) -> Result<Self> {
        layout::state(channel.hold())?;
        Ok(Self { pins: Pins::new(channel.hold()), channel })
    }
}

impl Store {
    #[inline]
    fn hold(&self) -> &Hold {
        self.channel.hold()
    }

    #[inline]
    fn key<'a>(&self, key: &'a [u8]) -> Result<Key<'a>> {
        Ok(Key::new(layout::state(self.hold())?, key))
    }

    fn stored(&self, entry: Kept) -> Stored {
        Stored { pins: self.pins.clone(), entry: Arc::new(entry) }
    }

    /// The number of values. It takes the lock if that is taken, to count no undone step.
    pub fn count(&self, deadline: &Deadline<'_>) -> Result<usize> {
        let state = self.channel.state();
        let is_taken = !state.messages.lock.is_free();
        let _change = is_taken.then(|| Change::begin(self.hold(), deadline)).transpose()?;
        Ok(state.counters.0.values.get() as usize)
    }

    /// Whether a key has a value. That does not count as reading it.
    pub fn contains(&self, key: &[u8], deadline: &Deadline<'_>) -> Result<bool> {
        Ok(self.pins.find(self.hold(), self.key(key)?, deadline)?.is_some())
    }

    /// The value of a key.
    #[inline]
    pub fn get(&self, key: &[u8], deadline: &Deadline<'_>) -> Result<Option<Stored>> {
        let Some(entry) = self.pins.find(self.hold(), self.key(key)?, deadline)? else {
            return Ok(None);
        };
        let found = Entry::at(&self.pins.heap, entry.id.index())?;
        let body = found.body();
        let manifest = self.pins.heap.mapping.address_of(body.manifest.get());
        [0, 64].into_iter().for_each(|line| sys::prefetch(manifest.wrapping_add(line), false));
        let was_read = &body.was_read;
        // Only if it changes, so that readers do not take the cache line from each other.
        if was_read.get() == 0 {
            was_read.init(1);
        }
        Ok(Some(self.stored(entry)))
    }

    /// The next keys of a listing, one after the other. The first call gives at most `most`, and the
    /// second gives the others that the store had then and still has.
    pub fn next_keys(
        &self,
        listing: &mut Listing,
        most: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Vec<u8>> {
        let mut keys = Vec::new();
        let change = Change::begin(self.hold(), deadline)?;
        let (is_first, counters) = (listing.puts.is_none(), change.counters());
        let puts = *listing.puts.get_or_insert(counters.puts.get());
        listing.is_complete = !is_first || counters.values.get() as usize <= most;
        for record in change.values().take(if is_first { most } else { usize::MAX }) {
            let record = record?;
            let put = change.first_put(record)?;
            if !listing.is_complete {
                listing.given.push(put);
            } else if put > puts || listing.given.binary_search(&put).is_ok() {
                continue;
            }
            keys.extend_from_slice(change.entry(record)?.key());
        }
        listing.given.sort_unstable();
        Ok(keys)
    }

    /// Removes a key's value, unless `only` is given and it is another. Says whether it did.
    pub fn remove(
        &self,
        key: &[u8],
        only: Option<&Stored>,
        deadline: &Deadline<'_>,
    ) -> Result<bool> {
        let (key, mut change) = (self.key(key)?, Change::begin(self.hold(), deadline)?);
        let found = change.find(key)?;
        let found = found.filter(|it| only.is_none_or(|only| only.entry.id.index() == it.block));
        found.map(|found| change.retire(found)).transpose()?;
        pins::finish(change);
        Ok(found.is_some())
    }

    /// Removes the values that it has now, a batch at a time.
    pub fn clear(&self, deadline: &Deadline<'_>) -> Result<()> {
        for _ in 0..self.count(deadline)?.div_ceil(BATCH) {
            let mut change = Change::begin(self.hold(), deadline)?;
            for record in change.values().take(BATCH).collect::<Result<Vec<_>>>()? {
                change.retire_record(record)?;
                change.commit();
            }
            pins::finish(change);
            deadline.check_signals()?;
        }
        Ok(())
    }

    /// Waits until nobody else is making the key's value. `None` if the key then has one.
    pub fn claim(&self, key: &[u8], deadline: &Deadline<'_>) -> Result<Option<Claim>> {
        Claim::take(self.hold(), self.key(key)?, deadline)
    }

    /// Fails unless a value of `size` can have room, in place of one of `replaced` bytes. Says whether
    /// others must go for that.
    fn check_room(&self, size: u64, replaced: u64) -> Result<bool> {
        let (used, maxbytes) = (self.channel.bytes(), self.channel.maxbytes());
        if maxbytes == 0 || used.saturating_sub(replaced).saturating_add(size) <= maxbytes {
            return Ok(false);
        }
        let (size_text, used, limit) = (bytes(size), bytes(used), bytes(maxbytes));
        if size > maxbytes {
            return Err(Error::OutOfMemory(format!(
                "a value of {size_text} can never fit in a store whose maxbytes is {limit}: raise that"
            )));
        }
        if layout::state(self.hold())?.evicts.get() != 0 {
            return Ok(true);
        }
        Err(Error::OutOfMemory(format!(
            "no room for a value of {size_text} in a store that has {used} of its maxbytes of \
             {limit}: delete some values, raise maxbytes, or make the store with overflow='evict'"
        )))
    }

    /// Eviction usually follows the copy, so that a value that fails costs no other. It comes first
    /// if the heap has no room for both, and goes on until that has. The `shared` bytes are there already.
    fn evict_for_the_heap(
        &self,
        key: Key<'_>,
        size: u64,
        shared: u64,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        const SLACK: u64 = 256 << 10;
        let (heap, used, maxbytes) =
            (self.channel.heap(), self.channel.bytes(), self.channel.maxbytes());
        if layout::state(self.hold())?.evicts.get() == 0 || size > maxbytes {
            return Ok(());
        }
        let missing = heap
            .unavailable()
            .saturating_add(size - shared + SLACK)
            .saturating_sub(heap.header().budget.get());
        let Some(kept) = used.checked_sub(missing).filter(|_| missing != 0) else { return Ok(()) };
        loop {
            let mut change = Change::begin(self.hold(), deadline)?;
            let old = change.find(key)?;
            let is_done = || self.channel.bytes() <= kept.max(old.map_or(0, |old| old.bytes));
            for step in (0..BATCH).take_while(|_| !is_done()) {
                change.evict(old, step < BATCH / 2)?;
            }
            let is_done = is_done();
            pins::finish(change);
            if is_done {
                return Ok(());
            }
        }
    }

    /// An entry with a snapshot of the draft, whose CUDA tensors are complete.
    ///
    /// # Safety
    /// That of [`put`](Self::put).
    unsafe fn seal(
        &self,
        key: Key<'_>,
        draft: &Draft<'_>,
        deadline: &Deadline<'_>,
    ) -> Result<Hold> {
        key.check_length()?;
        let (heap, counted) =
            (self.channel.heap(), |size: u64| size.max(LEAST_BYTES + key.bytes.len() as u64));
        let is_on_host = draft.views.iter().all(|view| view.device == Device::Cpu);
        let admitted = Cell::new(0);
        let admit = |size: u64, shared| {
            admitted.set(size);
            if is_on_host {
                self.evict_for_the_heap(key, counted(size), shared, deadline)?;
            }
            // Before the copy. Without the lock it may be wrong, so only the lock can refuse.
            if self.check_room(counted(size), 0).is_ok() {
                return Ok(());
            }
            let change = Change::begin(self.hold(), deadline)?;
            self.check_room(counted(size), change.find(key)?.map_or(0, |old| old.bytes)).map(drop)
        };
        let mut views = draft.views.to_vec();
        for view in views.iter_mut().filter(|it| it.device == Device::Cpu && !it.is_frozen()) {
            view.type_tag.flags &= !TypeTag::READ_ONLY;
        }
        let options = SealOptions { snapshot: true, admit: Some(&admit), ..SealOptions::default() };
        // SAFETY: the caller's.
        let message =
            unsafe { seal::seal(heap, &Draft { views: &views, ..*draft }, options, deadline)? };
        if !is_on_host {
            // Or else a death before the copies had run would leave a value that never opens.
            Delivery::new(message.clone(), Header::default(), Audience::Several)
                .await_success(deadline)?;
        }
        let size = admitted.get();
        let is_plain = is_on_host && size <= PLAIN_BYTES && !views.iter().any(|it| it.is_frozen());
        let entry = Entry::make(heap, key, Some(message), deadline)?;
        let body = entry.body::<EntryBody>(ENTRY)?;
        body.bytes.init(counted(size));
        body.is_plain.init(is_plain.into());
        Ok(entry)
    }

    /// Gives the store an entry. False if the key has a value, and that is not to be replaced.
    fn insert(
        &self,
        key: Key<'_>,
        entry: &mut Hold,
        replaces: bool,
        deadline: &Deadline<'_>,
    ) -> Result<bool> {
        let (heap, mut table) = (self.channel.heap(), None::<Hold>);
        let size = Entry::at(heap, entry.index())?.body().bytes.get();
        // Readers cannot keep it from ending by reading everything again and again.
        let mut spares_left = self.channel.state().counters.0.values.get();
        loop {
            let mut change = Change::begin(self.hold(), deadline)?;
            let old = change.find(key)?;
            if old.is_some() && !replaces {
                return Ok(false);
            }
            let is_short = || self.check_room(size, old.map_or(0, |old| old.bytes));
            // First, so that nothing is evicted for a value that then finds no memory.
            if let Some(slots) =
                is_short().map(|_| change.slots_wanted())?.filter(|_| old.is_none())
            {
                match table.as_mut().filter(|table| table.size() >= 8 * slots) {
                    Some(table) => change.replace_table(table)?,
                    None => {
                        drop(change);
                        table = Some(Change::new_table(heap, slots, deadline)?);
                        continue;
                    }
                }
            }
            for _ in 0..BATCH {
                if !is_short()? {
                    change.insert(entry, old)?;
                    pins::finish(change);
                    self.channel.state().arrivals.0.notify(u32::MAX);
                    return Ok(true);
                }
                change.evict(old, spares_left != 0)?;
                spares_left = spares_left.saturating_sub(1);
            }
            pins::finish(change);
            table = None;
        }
    }

    /// Makes a snapshot of the draft the key's value.
    ///
    /// # Safety
    /// The draft's sources must do what [`Sources`](crate::raw::Sources) asks of them.
    pub unsafe fn put(&self, key: &[u8], draft: &Draft<'_>, deadline: &Deadline<'_>) -> Result<()> {
        let key = self.key(key)?;
        // SAFETY: the caller's.
        let mut entry = unsafe { self.seal(key, draft, deadline)? };
        self.insert(key, &mut entry, true, deadline).map(drop)
    }

    /// The same unless the key has a value. Returns the one that it then has.
    ///
    /// # Safety
    /// That of [`put`](Self::put).
    pub unsafe fn put_if_absent(
        &self,
        key: &[u8],
        draft: &Draft<'_>,
        deadline: &Deadline<'_>,
    ) -> Result<Stored> {
        let key = self.key(key)?;
        // SAFETY: the caller's.
        let mut entry = unsafe { self.seal(key, draft, deadline)? };
        let own = entry.duplicate(deadline)?;
        while !self.insert(key, &mut entry, false, deadline)? {
            if let Some(theirs) = self.get(key.bytes, deadline)? {
                return Ok(theirs);
            }
        }
        Ok(self.stored(own.into()))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.pins.close();
    }
}
