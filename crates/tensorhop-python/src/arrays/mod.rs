//! Arrays of no particular framework, and NumPy's.

pub mod array;
pub mod ndarray;
pub mod policy;
pub mod type_tags;
