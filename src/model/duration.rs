//! Lengths of time, as people write them.

use std::time::Duration;

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= YEAR => Ok(duration),
        _ => Err("write a number and a unit, up to a year, such as 500ms, 30s, 5m or 1h".into()),
    }
}

pub fn parse_interval(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?).filter(|d| !d.is_zero()).ok_or("it must be more than zero".into())
}
