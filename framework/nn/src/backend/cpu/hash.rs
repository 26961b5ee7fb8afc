//! Random bits for each element of a tensor, which take no memory and do not depend on how the work
//! is divided.

/// Odd multipliers and shifts spread every bit of the index over the whole hash.
#[inline(always)]
pub(crate) fn index_hash(key: [u32; 2], index: u32) -> u32 {
    let mut hash = (index ^ key[0]).wrapping_mul(0x9e37_79b1);
    hash = (hash ^ (hash >> 16)).wrapping_add(key[1]).wrapping_mul(0x85eb_ca6b);
    (hash ^ (hash >> 13)).wrapping_mul(0xc2b2_ae35)
}
