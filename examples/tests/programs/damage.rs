//! Damaged and oversized files get a quick error that names them.
