//! How much each sandbox of a profile may do.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;

use crate::model::Limit;

const MAX_PERIOD: Duration = Duration::from_secs(31 * 24 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Tunnels and requests in flight.
    pub connections: Option<u64>,
    pub rate: Option<Quota>,
    pub upload: Option<Quota>,
}

/// At most this much in any stretch of time of this length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub amount: u64,
    pub period: Duration,
}

impl Limits {
    /// One limit as a policy would spell it, if it is set.
    pub fn format_limit(&self, limit: Limit) -> Option<String> {
        match limit {
            Limit::Connections => self.connections.map(|count| count.to_string()),
            Limit::Client | Limit::Proxy => None,
            Limit::Rate => self.rate.map(|quota| quota.format_limit(quota.amount)),
            Limit::Upload => self.upload.map(|quota| quota.format_limit(exact_size(quota.amount))),
        }
    }
}

impl Quota {
    pub fn of_requests(text: &str) -> Result<Self, String> {
        Self::parse(text, |count| count.parse().ok())
            .ok_or("write a number above zero and a period, such as 100/s or 500/10m".into())
    }

    pub fn of_bytes(text: &str) -> Result<Self, String> {
        Self::parse(text, |size| size.parse().ok().map(|ByteSize(bytes)| bytes))
            .ok_or("write a size above zero and a period, such as 1GiB/h or 50MB/10m".into())
    }

    fn parse(text: &str, amount: impl Fn(&str) -> Option<u64>) -> Option<Self> {
        let (front, period) = text.split_once('/')?;
        let period = period.trim();
        let one = if period.starts_with(|c: char| c.is_ascii_digit()) { "" } else { "1" };
        let period = humantime::parse_duration(&format!("{one}{period}")).ok()?;
        let amount = amount(front.trim())?;
        (amount > 0 && !period.is_zero() && period <= MAX_PERIOD).then_some(Self { amount, period })
    }

    fn format_limit(self, amount: impl fmt::Display) -> String {
        let period = humantime::format_duration(self.period).to_string();
        let unit = period.strip_prefix('1').filter(|unit| unit.chars().all(char::is_alphabetic));
        format!("{amount}/{}", unit.unwrap_or(&period))
    }
}

pub fn parse_count(text: &str) -> Result<u64, String> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or("write a number above zero, or leave the key out for no limit".into())
}

/// In the largest unit that needs no rounding.
fn exact_size(bytes: u64) -> String {
    use bytesize::{GB, GIB, KB, KIB, MB, MIB};
    let units = [(GIB, "GiB"), (GB, "GB"), (MIB, "MiB"), (MB, "MB"), (KIB, "KiB"), (KB, "kB")];
    let (size, unit) =
        units.into_iter().find(|(size, _)| bytes.is_multiple_of(*size)).unwrap_or((1, "B"));
    format!("{}{unit}", bytes / size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_are_read_and_spelled_back() {
        for (written, spelled) in
            [("1GiB/h", "1GiB/h"), ("1.5 MB / 10min", "1500kB/10m"), ("1025/day", "1025B/day")]
        {
            let limits = Limits { upload: Quota::of_bytes(written).ok(), ..Limits::default() };
            assert_eq!(limits.format_limit(Limit::Upload).as_deref(), Some(spelled));
        }
        for wrong in ["100", "0/s", "-1/s", "1/0s", "1/", "/s", "1.5/s", "1/2y", "1KiB/s"] {
            assert!(Quota::of_requests(wrong).is_err(), "{wrong}");
        }
    }
}
