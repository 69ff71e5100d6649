//! Descriptors that all members of a heap can reach.

pub(crate) mod doorbells;
pub(super) mod parking;
pub(super) mod socket_pair;
