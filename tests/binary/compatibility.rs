//! What release `f9ef908` stored must still open.
