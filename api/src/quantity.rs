//! Kubernetes quantities, read exactly.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, anyhow, bail};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Longer text is refused unread.
pub const MAX_LENGTH: usize = 64;
/// Exponents are bounded, since the API server's cost of reading one grows with its value.
pub const MAX_EXPONENT: i32 = 99;
const GENERAL_HINT: &str = "give an amount such as 8Gi";

/// An amount of memory in whole MiB. In text and JSON it is a quantity such as `8Gi`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mib(pub u64);

impl Mib {
    /// The largest amount accepted: 1Pi.
    pub const MAX: Self = Self(1 << 30);

    pub const fn gib(count: u64) -> Self {
        Self(count << 10)
    }

    pub const fn floor(bytes: u64) -> Self {
        Self(bytes >> 20)
    }

    pub const fn ceil(bytes: u64) -> Self {
        Self(bytes.div_ceil(1 << 20))
    }

    pub const fn bytes(self) -> u64 {
        self.0.saturating_mul(1 << 20)
    }

    /// Reads an amount from 1Mi to 1Pi, rounded up. The error quotes the text and suggests a fix.
    pub fn parse_positive(text: &str) -> Result<Self> {
        match text.parse()? {
            Self(0) => bail!("{text:?} is below 1Mi; give an amount such as 8Gi"),
            amount => Ok(amount),
        }
    }
}

/// Reads zero, or an amount from 1Mi to 1Pi, rounded up.
impl FromStr for Mib {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let quantity: Quantity = text.parse()?;
        if quantity.is_zero() {
            return Ok(Self(0));
        }
        if quantity.negative {
            bail!("{text:?} is negative; give an amount such as 8Gi");
        }
        if quantity < Self(1).into() {
            bail!("{text:?} is below 1Mi; {}", hint_for_too_little(text));
        }
        if quantity > Self::MAX.into() {
            bail!("{text:?} is above 1Pi; give an amount such as 8Gi");
        }
        Ok(Self::ceil(quantity.whole() + u64::from(quantity.has_fraction())))
    }
}

impl fmt::Display for Mib {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&match self.0 {
            0 => "0".into(),
            mib if mib.is_multiple_of(1024) => format!("{}Gi", mib / 1024),
            mib => format!("{mib}Mi"),
        })
    }
}

impl std::ops::Add for Mib {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

/// Stops at zero.
impl std::ops::Sub for Mib {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl std::iter::Sum for Mib {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self(0), |sum, amount| sum + amount)
    }
}

impl Serialize for Mib {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Mib {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        text_of(&serde_json::Value::deserialize(deserializer)?).and_then(|text| text.parse()).map_err(de::Error::custom)
    }
}

/// YAML turns `8589934592` into a number, which Kubernetes accepts as a quantity too.
pub fn text_of(value: &serde_json::Value) -> Result<String> {
    match value {
        serde_json::Value::String(text) => Ok(text.clone()),
        serde_json::Value::Number(number) => Ok(number.to_string()),
        other => bail!("{other} is not a quantity; give an amount such as 8Gi"),
    }
}

/// Any quantity, in the billionths to which Kubernetes rounds up. Sizes past 2^64 all compare as 2^64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantity {
    negative: bool,
    nanos: u128,
}

const NANOS: u128 = 1_000_000_000;

impl Quantity {
    pub const ONE: Self = Self { negative: false, nanos: NANOS };
    const HUGE: u128 = NANOS << 64;

    fn is_zero(self) -> bool {
        self.nanos == 0
    }

    fn whole(self) -> u64 {
        u64::try_from(self.nanos / NANOS).unwrap_or(u64::MAX)
    }

    fn has_fraction(self) -> bool {
        !self.nanos.is_multiple_of(NANOS)
    }

    /// The value, if it is a whole number that is not negative.
    pub fn count(self) -> Option<u64> {
        (!self.negative && !self.has_fraction()).then(|| self.whole())
    }
}

impl From<Mib> for Quantity {
    fn from(amount: Mib) -> Self {
        Self { negative: false, nanos: u128::from(amount.bytes()) * NANOS }
    }
}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let signed = |quantity: &Self| quantity.nanos.cast_signed() * if quantity.negative { -1 } else { 1 };
        signed(self).partial_cmp(&signed(other))
    }
}

impl FromStr for Quantity {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() > MAX_LENGTH {
            bail!("a quantity of {} characters is too long; give an amount such as 8Gi", text.len());
        }
        let invalid = || anyhow!("{text:?} is not a Kubernetes quantity; {}", hint_for_spelling(text));
        let (number, suffix) = split_number(text.strip_prefix(['+', '-']).unwrap_or(text));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return Err(invalid());
        }
        let (power_of_two, power_of_ten) = scale(suffix).ok_or_else(invalid)?;
        let digits = whole.bytes().chain(fraction.bytes()).map(|digit| digit - b'0').collect();
        let nanos = scale_up(digits, power_of_two, power_of_ten + 9 - fraction.len() as i32);
        Ok(Self { negative: text.starts_with('-') && nanos != 0, nanos })
    }
}

fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()))
}

/// The powers of two and of ten that a suffix stands for.
fn scale(suffix: &str) -> Option<(u32, i32)> {
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
    if let Some(index) = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        return Some((10 * (index as u32 + 1), 0));
    }
    if let Some(index) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        return Some((0, 3 * index as i32 - 9));
    }
    let exponent = suffix.strip_prefix(['e', 'E'])?.parse().ok()?;
    (-MAX_EXPONENT..=MAX_EXPONENT).contains(&exponent).then_some((0, exponent))
}

/// `digits` × 2^`power_of_two` × 10^`power_of_ten`, rounded up. Long multiplication keeps every digit.
fn scale_up(mut digits: Vec<u8>, power_of_two: u32, power_of_ten: i32) -> u128 {
    let mut carry = 0;
    for digit in digits.iter_mut().rev() {
        carry += u128::from(*digit) << power_of_two;
        *digit = (carry % 10) as u8;
        carry /= 10;
    }
    while carry > 0 {
        digits.insert(0, (carry % 10) as u8);
        carry /= 10;
    }
    let kept = digits.len().saturating_add_signed(power_of_ten as isize);
    let rounds_up = digits.iter().skip(kept).any(|&digit| digit != 0);
    digits.resize(kept, 0);
    let value = digits.iter().fold(0, |value, &digit| (value * 10 + u128::from(digit)).min(Quantity::HUGE));
    (value + u128::from(rounds_up)).min(Quantity::HUGE)
}

fn hint_for_too_little(text: &str) -> String {
    match split_number(text) {
        (number, "") => hint("a bare number counts bytes: ", &format!("{number}Mi")),
        (number, "m") => hint("m means thousandths of a byte: ", &format!("{number}Mi")),
        // The API server rewrites a capacity of 3000 as 3k.
        (number, "k") if !number.contains('.') => {
            hint(&format!("that is {number}000 bytes: "), &format!("{number}000Mi"))
        }
        _ => GENERAL_HINT.into(),
    }
}

fn hint_for_spelling(text: &str) -> String {
    let (number, unit) = split_number(text.trim());
    let unit = unit.trim().to_ascii_uppercase();
    match unit.trim_end_matches('B').trim_end_matches('I') {
        prefix @ ("K" | "M" | "G" | "T") if number.parse::<f64>().is_ok() => hint("", &format!("{number}{prefix}i")),
        _ => GENERAL_HINT.into(),
    }
}

/// A guess is shown only if it is an amount itself.
fn hint(reason: &str, guess: &str) -> String {
    let is_amount = guess.parse().is_ok_and(|guess: Quantity| guess >= Mib(1).into() && guess <= Mib::MAX.into());
    if is_amount { format!("{reason}did you mean {guess}?") } else { GENERAL_HINT.into() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn amounts_are_exact_and_rounded_up() {
        for (text, mib) in [
            ("16Gi", 16384),
            ("1.5Gi", 1536),
            (".5Gi", 512),
            ("+1.Gi", 1024),
            ("16G", 15259),
            ("1048576", 1),
            ("1048577", 2),
            ("1048576001m", 2),
            ("1024Ki", 1),
            ("1e9", 954),
            ("1E+9", 954),
            ("10000000000e-1", 954),
            ("1Pi", 1 << 30),
            ("0.0009765625Gi", 1),
            ("1.0000000000000000000000000000000000000000000000000001Gi", 1025),
        ] {
            assert_eq!(Mib::parse_positive(text).unwrap(), Mib(mib), "{text}");
        }
    }

    #[test]
    fn refusals_name_the_value_and_the_fix() {
        for (text, expected) in [
            ("3000", "did you mean 3000Mi?"),
            ("3000m", "did you mean 3000Mi?"),
            ("0", "below 1Mi"),
            ("0.5", "below 1Mi; give an amount such as 8Gi"),
            ("512KB", "quantity; give an amount such as 8Gi"),
            ("1048575", "below 1Mi"),
            ("-1Gi", "negative"),
            ("16Ei", "above 1Pi"),
            ("1125899906842625", "above 1Pi"),
            ("1e99", "above 1Pi"),
            ("16GB", "did you mean 16Gi?"),
            ("16gi", "did you mean 16Gi?"),
            ("16 GiB", "did you mean 16Gi?"),
            ("4Gi ", "did you mean 4Gi?"),
            ("Gi", "not a Kubernetes quantity"),
            ("", "not a Kubernetes quantity"),
            ("1.2.3Gi", "not a Kubernetes quantity"),
            ("1,5Gi", "not a Kubernetes quantity"),
            ("1e2147483648", "not a Kubernetes quantity"),
        ] {
            let message = Mib::parse_positive(text).unwrap_err().to_string();
            assert!(message.contains(expected) && message.contains(&format!("{text:?}")), "{text}: {message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn what_is_printed_reads_back(mib in 0..=Mib::MAX.0) {
            prop_assert_eq!(Mib(mib).to_string().parse::<Mib>().unwrap(), Mib(mib));
        }

        #[test]
        fn every_guess_is_an_amount(text in r"[0-9]{0,5}\.?[0-9]{1,3} ?([mk]|[KMGTkmgt]i?B)?") {
            let message = Mib::parse_positive(&text).err().map(|error| error.to_string()).unwrap_or_default();
            if let Some((_, guess)) = message.split_once("did you mean ") {
                prop_assert!(Mib::parse_positive(guess.trim_end_matches('?')).is_ok(), "{}", message);
            }
        }

        #[test]
        fn bytes_round_up(bytes in 1u64 << 20..=1 << 50) {
            prop_assert_eq!(bytes.to_string().parse::<Mib>().unwrap(), Mib::ceil(bytes));
        }

        #[test]
        fn any_text_is_an_amount_in_range_or_an_error(text in "[-+]?[0-9.]{0,40}[eEKMGTPimnué ]{0,2}-?[0-9]{0,12}") {
            prop_assert!(Mib::parse_positive(&text).is_ok_and(|mib| (1..=Mib::MAX.0).contains(&mib.0))
                || Mib::parse_positive(&text).unwrap_err().to_string().contains(';'));
        }
    }
}
