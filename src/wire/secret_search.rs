//! Finds a secret in bytes, where each byte of it may be plain or in any URL or JSON escape.
//!
//! Encoders disagree on which bytes they escape, so the forms of a secret cannot be listed. The
//! search follows every reading of the data instead. `mask` replaces what is found here.

use std::ops::Range;

/// How many layers of escaping are read. With two, JSON in a URL (`%5C%2F`), JSON in JSON (`\\/`)
/// and a URL in a URL (`%252F`) all match.
const LAYERS: u8 = 2;

#[derive(Default)]
pub struct Found {
    /// The places that hold a secret. They may overlap.
    pub matches: Vec<Range<usize>>,
    /// The first place from which the rest of the data could be the start of a secret.
    pub partial_start: Option<usize>,
}

/// Adds every occurrence of `secret` in `data` to `found`.
pub fn find(secret: &[u8], data: &[u8], found: &mut Found) {
    let Some(&first) = secret.first() else { return };
    let mut search = Search { data, needs_more: false, states: Vec::new(), ends: Vec::new() };
    // `+` stands for a space, and a byte above 0x7f has a second form that starts with another byte.
    let other_first = match first {
        b' ' => Some(b'+'),
        0x80.. => Some(latin1_in_utf8(first)[0]),
        _ => None,
    };
    let other_starts = other_first.into_iter().flat_map(|byte| memchr::memchr_iter(byte, data));
    let starts = memchr::memchr3_iter(first, b'%', b'\\', data).chain(other_starts);
    starts.filter(|&start| may_start_with(&data[start..], secret)).for_each(|start| {
        search.needs_more = false;
        if let Some(end) = search.longest_match(secret, start) {
            found.matches.push(start..end);
        }
        if search.needs_more && found.partial_start.is_none_or(|earlier| start < earlier) {
            found.partial_start = Some(start);
        }
    });
}

/// Rules out most places in bulk data by their first bytes, so that few need the full search.
#[inline]
fn may_start_with(data: &[u8], secret: &[u8]) -> bool {
    let (&[one, two, three, ..], &[first, second, ..]) = (data, secret) else { return true };
    if !first.is_ascii_alphanumeric() || !second.is_ascii_graphic() {
        return true;
    }
    // An escape stands for the first byte, or for the `%` or `\` of an inner escape.
    let is_wanted = |high: u8, low: u8| {
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let value = digit(high).zip(digit(low)).map(|(high, low)| (high * 16 + low) as u8);
        value.is_some_and(|value| value == first || starts_escape(value))
    };
    match (one, two) {
        (b'%' | b'\\', b'u') => match data.get(2..6) {
            Some(&[b'0', b'0', high, low]) => is_wanted(high, low),
            digits => digits.is_none(),
        },
        (b'%', _) => is_wanted(two, three),
        (b'\\', b'\\') => matches!(three, b'u' | b'x'),
        (b'\\', _) => two == b'x',
        _ => two == second || starts_escape(two),
    }
}

struct Search<'a> {
    data: &'a [u8],
    /// Whether a reading matched as far as the end of the data.
    needs_more: bool,
    /// The readings still to follow, as offsets into the secret and the data, largest first.
    states: Vec<(usize, usize)>,
    ends: Vec<usize>,
}

impl Search<'_> {
    fn longest_match(&mut self, secret: &[u8], start: usize) -> Option<usize> {
        let mut longest = None;
        self.states.push((0, start));
        while let Some((index, at)) = self.states.pop() {
            let Some(&byte) = secret.get(index) else {
                longest = longest.max(Some(at));
                continue;
            };
            let mut ends = std::mem::take(&mut self.ends);
            self.read_byte(byte, at, LAYERS, &mut |_, end| ends.push(end));
            if !byte.is_ascii() {
                // Many servers read a header as Latin-1, and then write it as UTF-8.
                let [lead, trail] = latin1_in_utf8(byte);
                self.read_byte(lead, at, LAYERS, &mut |search, at| {
                    search.read_byte(trail, at, LAYERS, &mut |_, end| ends.push(end));
                });
            }
            self.states.extend(ends.drain(..).map(|end| (index + 1, end)));
            if let Some(character) = leading_non_ascii(&secret[index..]) {
                let units = character.encode_utf16(&mut [0; 2]).to_vec();
                self.read_utf16(&units, at, &mut |_, end| ends.push(end));
                self.states.extend(ends.drain(..).map(|end| (index + character.len_utf8(), end)));
            }
            self.ends = ends;
            // Readings that meet are followed once, or a run of `\` would take exponential time.
            self.states.sort_unstable_by(|left, right| right.cmp(left));
            self.states.dedup();
        }
        longest
    }

    /// Calls `then` with the end of each form of `byte` that starts at `at`.
    fn read_byte(&mut self, byte: u8, at: usize, layers: u8, then: Then<'_, Self>) {
        let Some(seen) = self.peek(at) else { return };
        if seen == byte {
            then(self, at + 1);
        }
        let Some(layers) = layers.checked_sub(1) else { return };
        if byte == b' ' {
            self.read_byte(b'+', at, layers, then);
        }
        if !starts_escape(seen) {
            return;
        }
        self.read_byte(b'%', at, layers, &mut |search, at| {
            search.read_hex(b"", byte.into(), 2, at, then);
            search.read_hex(b"u", byte.into(), 4, at, then);
        });
        self.read_byte(b'\\', at, layers, &mut |search, at| {
            search.read_hex(b"x", byte.into(), 2, at, then);
            search.read_hex(b"u", byte.into(), 4, at, then);
            if let Some(letter) = short_escape(byte) {
                search.read_byte(letter, at, layers, then);
            }
        });
    }

    /// Reads a `\uXXXX` or `%uXXXX` for each of `units`.
    fn read_utf16(&mut self, units: &[u16], at: usize, then: Then<'_, Self>) {
        let Some((&unit, rest)) = units.split_first() else { return then(self, at) };
        for escape in *b"\\%" {
            self.read_byte(escape, at, LAYERS - 1, &mut |search, at| {
                search.read_hex(b"u", unit, 4, at, &mut |search, at| {
                    search.read_utf16(rest, at, then);
                });
            });
        }
    }

    /// Reads `prefix`, and then `value` as this many hexadecimal digits in either case.
    fn read_hex(
        &mut self,
        prefix: &[u8],
        value: u16,
        len: u8,
        mut at: usize,
        then: Then<'_, Self>,
    ) {
        let digit = |place: u8| b"0123456789abcdef"[usize::from((value >> (4 * place)) & 0xf)];
        for expected in prefix.iter().copied().chain((0..len).rev().map(digit)) {
            if self.peek(at).is_none_or(|seen| seen.to_ascii_lowercase() != expected) {
                return;
            }
            at += 1;
        }
        then(self, at);
    }

    fn peek(&mut self, at: usize) -> Option<u8> {
        self.needs_more |= at >= self.data.len();
        self.data.get(at).copied()
    }
}

/// Continues a reading from an offset into the data.
type Then<'f, S> = &'f mut dyn FnMut(&mut S, usize);

fn starts_escape(byte: u8) -> bool {
    matches!(byte, b'%' | b'\\')
}

/// Returns what follows the backslash in the two-byte escape of `byte`, if it has one.
fn short_escape(byte: u8) -> Option<u8> {
    match byte {
        b'"' | b'\'' | b'\\' | b'/' => Some(byte),
        0x08 => Some(b'b'),
        0x0c => Some(b'f'),
        b'\n' => Some(b'n'),
        b'\r' => Some(b'r'),
        b'\t' => Some(b't'),
        _ => None,
    }
}

fn latin1_in_utf8(byte: u8) -> [u8; 2] {
    [0xc0 | (byte >> 6), 0x80 | (byte & 0x3f)]
}

fn leading_non_ascii(bytes: &[u8]) -> Option<char> {
    if bytes.first()?.is_ascii() {
        return None;
    }
    bytes[..bytes.len().min(4)].utf8_chunks().next()?.valid().chars().next()
}
