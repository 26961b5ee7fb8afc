//! "Best" means best, and a score is honest.
