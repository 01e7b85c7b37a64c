//! Floods of denials, and what they cost the audit log and the metrics.
