//! Runs the library's own source files under loom, which tries the ways in which threads can
//! interleave and the stale values that each load may see.
//!
//! `sys` and `descriptors` include those files by path, beside stand-ins for what they import.
//! `process` uses them as the library's upper layers do, and `properties` holds the tests.

#![cfg(test)]

mod descriptors;
mod explore;
mod process;
mod properties;
mod sys;
mod world;
