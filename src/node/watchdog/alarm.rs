//! Says so when a GPU's watchdog cannot see or act. Another thread keeps the count, since that one may hang.

use std::sync::{Arc, Mutex};

use vramshare_core::verdict::READINGS;

/// The alarm goes off after this many ticks in which the watchdog could not have stopped anybody.
const PATIENCE: u32 = 10;

#[derive(Clone, Default)]
pub struct Alarm(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    sound_rounds_in_a_row: u32,
    ticks_since_all_was_well: u32,
    last_failure: Option<String>,
}

impl Alarm {
    /// By the watchdog, after each round.
    pub fn report(&self, failure: Option<String>) {
        let mut counts = self.0.lock().unwrap();
        if failure.is_some() {
            counts.sound_rounds_in_a_row = 0;
            counts.last_failure = failure;
        } else if counts.sound_rounds_in_a_row + 1 < READINGS {
            counts.sound_rounds_in_a_row += 1;
        } else {
            counts.ticks_since_all_was_well = 0;
            counts.last_failure = None;
        }
    }

    /// By the other thread, on each tick. Gives the reason while the alarm is on.
    pub fn tick(&self) -> Option<String> {
        let mut counts = self.0.lock().unwrap();
        counts.ticks_since_all_was_well = counts.ticks_since_all_was_well.saturating_add(1);
        let reason = counts.last_failure.as_deref().unwrap_or("a call to the NVIDIA driver does not return");
        (counts.ticks_since_all_was_well > PATIENCE).then(|| reason.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A round is `.` if it is sound, `x` if it fails, and `-` if it does not end. Gives `!` where the alarm is on.
    fn alarms(rounds: &str) -> String {
        let alarm = Alarm::default();
        let tick = |round| {
            if round != '-' {
                alarm.report((round == 'x').then(|| "it failed".into()));
            }
            if alarm.tick().is_some() { '!' } else { ' ' }
        };
        rounds.chars().map(tick).collect()
    }

    #[test]
    fn it_goes_off_for_whatever_keeps_three_sound_rounds_from_coming_in_a_row() {
        assert_eq!(alarms("...xxxx...xxxx..."), "                 ");
        assert_eq!(alarms("...xxxxxxxxxxx..."), "            !!!! ");
        assert_eq!(alarms("...x..x..x..x..x."), "            !!!!!");
        assert_eq!(alarms("...-----------..."), "            !!   ");
    }
}
