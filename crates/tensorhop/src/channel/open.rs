//! Making channels of any kind, and finding them by name or by ticket.

use std::time::Duration;

use super::base::{Channel, ChannelKind, ChannelType};
use super::reclaim;
use crate::deadline::{Backoff, Deadline};
use crate::error::{Error, Result};
use crate::heap::Hold;
use crate::link::address::Name;
use crate::link::names::{self, Offer};

/// The name that a channel is made with.
#[derive(Clone, Copy)]
pub enum Naming<'a> {
    /// It has none.
    None,
    /// One that nobody may have yet, and that ends with this handle.
    Exclusive(&'a str),
    /// One that lasts while any handle that opened it does. If it exists, its channel is joined.
    Lasting(&'a str),
}

impl<'a> Naming<'a> {
    /// A lasting name, an exclusive one or none.
    pub fn new(name: Option<&'a str>, is_lasting: bool) -> Self {
        name.map_or(Self::None, if is_lasting { Self::Lasting } else { Self::Exclusive })
    }
}

/// The constructors of every kind of channel.
pub trait Open: ChannelType {
    /// Makes one in this process's home heap, or joins the one that has a lasting name already.
    fn create(options: Self::Options, naming: Naming<'_>, deadline: &Deadline<'_>) -> Result<Self> {
        Self::check(options)?;
        handle_on(Channel::named(Self::KIND, naming, || Self::make(options, deadline), deadline)?)
    }

    /// Waits for the one that has this name, and joins it.
    fn open(name: &str, deadline: &Deadline<'_>) -> Result<Self> {
        handle_on(Channel::await_name(Some(Self::KIND), name, deadline)?)
    }

    /// The one that a redeemed ticket holds.
    fn attach(hold: Hold) -> Result<Self> {
        handle_on(Channel::attach(hold, Self::KIND)?)
    }
}

impl<T: ChannelType> Open for T {}

fn handle_on<T: ChannelType>(channel: Channel) -> Result<T> {
    channel.heap().set_shrinker(reclaim::in_all_channels);
    T::new(channel)
}

/// Calls `attempt` until it gives a channel. `None` on timeout.
fn poll(
    deadline: &Deadline<'_>,
    mut attempt: impl FnMut() -> Result<Option<Channel>>,
) -> Result<Option<Channel>> {
    let mut backoff = Backoff::between(Duration::from_millis(1), Duration::from_millis(20));
    loop {
        if let Some(channel) = attempt()? {
            return Ok(Some(channel));
        }
        if !backoff.sleep(deadline)? {
            return Ok(None);
        }
    }
}

impl Channel {
    /// The channel that `make` gives, under its name; or the one that has a lasting name already.
    fn named(
        kind: ChannelKind,
        naming: Naming<'_>,
        make: impl Fn() -> Result<Self>,
        deadline: &Deadline<'_>,
    ) -> Result<Self> {
        // Two programs that start together both get the channel, however short their timeouts.
        let patient = deadline.with_at_least(Duration::from_millis(200));
        match naming {
            Naming::None => make(),
            Naming::Exclusive(name) => make()?.offer_as(name, false, deadline),
            Naming::Lasting(name) => {
                let join_or_make = || match Self::join(Some(kind), name, deadline)? {
                    None => match make()?.offer_as(name, true, deadline) {
                        Err(Error::NameInUse(_)) if !Name::User(name).is_other_file() => Ok(None),
                        other => other.map(Some),
                    },
                    joined => Ok(joined),
                };
                poll(&patient, join_or_make)?.ok_or_else(|| Error::NameIsSilent(name.into()))
            }
        }
    }

    fn offer_as(mut self, name: &str, is_lasting: bool, deadline: &Deadline<'_>) -> Result<Self> {
        self.state().label.set_name(name);
        let target = (self.heap(), self.hold().id());
        self.offer = Some(Offer::new(&Name::User(name), is_lasting, target, deadline)?);
        Ok(self)
    }

    /// The one that has this name now. It must be of `kind`, if that is given.
    fn join(
        kind: Option<ChannelKind>,
        name: &str,
        deadline: &Deadline<'_>,
    ) -> Result<Option<Self>> {
        let Some(answer) = names::ask(&Name::User(name), deadline)? else { return Ok(None) };
        let Some(hold) = answer.heap.hold_by_id(answer.block, deadline)? else { return Ok(None) };
        let found = ChannelKind::of(hold.block().kind())?;
        if let Some(wanted) = kind.filter(|&wanted| wanted != found) {
            return Err(Error::Invalid(format!(
                "{name:?} is a {found:?}, not a {wanted:?}: open it as what it is, or choose \
                 another name"
            )));
        }
        let mut channel = Self::attach(hold, found)?;
        (channel.offer, channel.was_joined) = (answer.pass_on()?, true);
        Ok(Some(channel))
    }

    fn await_name(kind: Option<ChannelKind>, name: &str, deadline: &Deadline<'_>) -> Result<Self> {
        let joined = poll(deadline, || Self::join(kind, name, deadline))?;
        joined.ok_or_else(|| Error::NameNotFound(name.into()))
    }

    /// Whether this handle is one of those that a lasting name lasts for.
    pub fn has_lasting_name(&self) -> bool {
        self.offer.as_ref().is_some_and(Offer::is_lasting)
    }

    /// Waits for a lasting name of any kind, and holds it and its contents without opening those.
    pub fn keep(name: &str, deadline: &Deadline<'_>) -> Result<Self> {
        let channel = Self::await_name(None, name, deadline)?;
        if !channel.has_lasting_name() {
            return Err(Error::Invalid(format!(
                "the name {name:?} ends with its creator, so it cannot be kept: have the program \
                 make it with open(name, create=True)"
            )));
        }
        Ok(channel)
    }
}
