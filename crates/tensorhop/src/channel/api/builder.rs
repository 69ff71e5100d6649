//! What the builders of all channels have in common.

use crate::channel::open::Naming;
use crate::deadline::Deadline;
use crate::error::Result;

pub(super) fn forever() -> Deadline<'static> {
    Deadline::after(None)
}

/// The options of one kind of channel.
pub trait Build {
    type Channel;

    fn build(self, naming: Naming<'_>) -> Result<Self::Channel>;
}

/// The settings of a new channel.
#[derive(Clone, Default)]
#[must_use]
pub struct Builder<O> {
    pub(super) options: O,
    name: Option<String>,
}

impl<O: Build> Builder<O> {
    /// Lets the same user's other programs open it, until it is dropped. A name with a `/` is the
    /// path of a socket file.
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Makes the channel.
    pub fn create(self) -> Result<O::Channel> {
        self.options.build(Naming::new(self.name.as_deref(), false))
    }

    /// Joins the channel that has this name, or makes it with these settings if there is none. A name
    /// that is made so lasts for as long as anybody who opened it has it.
    pub fn open_or_create(self, name: &str) -> Result<O::Channel> {
        self.options.build(Naming::Lasting(name))
    }
}
