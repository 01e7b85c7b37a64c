//! Parses durations such as `30s` or `5m`, for command-line flags and the admin API.

use std::time::Duration;

const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    #[error("write a number and a unit, such as 500ms, 30s, 5m or 1h, up to one year")]
    Invalid,
    #[error("the duration must be more than zero")]
    Zero,
}

/// Parses a duration that may be zero.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        _ => Err(DurationError::Invalid),
    }
}

/// Parses a duration that must not be zero.
pub fn parse_interval(text: &str) -> Result<Duration, DurationError> {
    let duration = parse_duration(text)?;
    if duration.is_zero() { Err(DurationError::Zero) } else { Ok(duration) }
}
