//! Tests that need the crate's insides: deaths at every step, damage, and models.
#![allow(unsafe_code)]
#![cfg(not(loom))]

mod allocator;
mod copies;
mod damage;
mod deaths;
pub(crate) mod faults;
mod frozen;
mod hosts;
mod independence;
mod lifetimes;
mod locks;
mod messages;
mod parking;
mod parsers;
mod privacy;
mod processes;
mod random;
mod replacing;
mod reports;
mod service;
mod store;
mod store_deaths;
mod storm;
mod threads;
mod topic_deaths;
mod versions;
