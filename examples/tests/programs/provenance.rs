//! No answer comes from the wrong model, and nothing stored is replaced unasked.
