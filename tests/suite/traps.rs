//! Candle's traps are caught in every stage.
