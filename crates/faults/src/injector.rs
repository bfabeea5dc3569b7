//! Counts one processor's events, and says which faults strike at each.

use std::collections::BTreeMap;

use tandem_spec::{Fault, FaultAction, FaultEvent, FaultRules, FaultSpec, FaultTiming};

use crate::chaos;
use crate::split_mix::SplitMix64;

/// The processor whose events are counted.
#[derive(Clone, Debug, Default)]
pub struct Target {
    /// The guest's name, which is empty for one that runs by itself.
    pub guest: String,
    /// For one of its remote processors, that one's name.
    pub remote: Option<String>,
    /// The names of its links, in the order of their slots. An unnamed link has the empty string.
    pub links: Vec<String>,
}

impl Target {
    /// Whether `fault` is for this processor.
    pub fn is_meant_by(&self, fault: &FaultSpec) -> bool {
        fault.guest.as_ref().is_none_or(|it| *it == self.guest) && fault.remote == self.remote
    }

    /// The place of the link that has this name, or this number.
    pub fn link_named(&self, name: &str) -> Option<usize> {
        let by_name = self.links.iter().position(|it| it == name);
        by_name.or(name.parse().ok().filter(|&it| it < self.links.len()))
    }

    /// What [`Self::link_named`] finds that link by.
    fn name_of(&self, link: usize) -> String {
        let name = self.links.get(link).filter(|it| !it.is_empty());
        name.filter(|it| self.link_named(it) == Some(link)).map_or(link.to_string(), Clone::clone)
    }
}

/// One kind of a processor's events. Each kind has its own count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EventKey {
    /// The link's place among the processor's.
    pub link: usize,
    /// What has happened.
    pub event: FaultEvent,
    /// `None` for an arrival.
    pub channel: Option<u16>,
}

/// The counts of one processor's events.
#[derive(Clone, Debug, Default)]
pub struct Injector(BTreeMap<EventKey, u64>);

impl Injector {
    /// Counts `key`, and returns the faults that strike at it. Each is narrowed down so that it
    /// would strike there and nowhere else.
    pub fn see(&mut self, target: &Target, rules: &FaultRules, key: EventKey) -> Vec<Fault> {
        let count = self.0.entry(key).or_default();
        *count += 1;
        let (count, EventKey { link, event, channel }) = (*count, key);
        let for_run = SplitMix64(rules.seed.unwrap_or(0)).with_text(&target.guest);
        let for_run = for_run.with_text(target.remote.as_deref().unwrap_or_default());
        let for_event = for_run.with(link as u64).with_text(event.name());
        let for_event = for_event.with(channel.unwrap_or(0).into()).with(count);

        let strikes = |&(index, fault): &(u64, &FaultSpec)| {
            // What `invent` names is what it makes up. It waits for DATA on any channel.
            let is_awaited = match fault.action {
                FaultAction::Invent => event == FaultEvent::Data,
                _ => fault.event == event && fault.channel.is_none_or(|it| Some(it) == channel),
            };
            is_awaited
                && target.is_meant_by(fault)
                && fault.link.as_ref().is_none_or(|it| target.link_named(it) == Some(link))
                && match fault.timing {
                    FaultTiming::At(wanted) => count == wanted,
                    FaultTiming::Every(period) => count.is_multiple_of(period),
                    FaultTiming::Chance(chance) => for_event.with(index).comes_up(chance),
                }
        };
        let named = (1..).zip(rules.fault.iter().map(|it| &it.0)).filter(strikes);
        let chosen = rules.chaos.then(|| chaos::choose(for_run, for_event.with(0), event, count));
        let chosen = chosen.flatten().map(|(action, time)| FaultSpec {
            event,
            time: Some(time),
            ..FaultSpec::new(action)
        });
        let narrow = |fault: FaultSpec| {
            Fault(FaultSpec {
                channel: fault.channel.or(channel),
                timing: FaultTiming::At(count),
                link: (target.links.len() > 1).then(|| target.name_of(link)),
                remote: target.remote.clone(),
                guest: Some(target.guest.clone()).filter(|it| !it.is_empty()),
                ..fault
            })
        };
        named.map(|(_, fault)| fault.clone()).chain(chosen).map(narrow).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(faults: &[&str], chaos: bool, seed: u64) -> FaultRules {
        let fault = faults.iter().map(|it| it.parse().unwrap()).collect();
        FaultRules { fault, chaos, seed: Some(seed) }
    }

    /// The faults in 1000 DATA events on each of two channels of the second link, in `order`.
    fn struck(rules: &FaultRules, order: fn(u16) -> u16) -> Vec<String> {
        let links = vec![String::new(), "bus".into()];
        let (target, mut injector) =
            (Target { guest: "a".into(), remote: None, links }, Injector::default());
        let key = |nth| EventKey { link: 1, event: FaultEvent::Data, channel: Some(order(nth)) };
        let faults = (0..2000).flat_map(|nth| injector.see(&target, rules, key(nth)));
        let mut texts = Vec::from_iter(faults.map(|it| it.to_string()));
        texts.sort();
        texts
    }

    #[test]
    fn each_channel_has_its_own_count_and_a_fault_strikes_only_where_it_is_meant() {
        let named = [
            "drop,channel=1,at=3,link=1",
            "delay,every=600,link=bus",
            "drop,guest=b",
            "drop,link=0",
            "drop,remote=fw",
            "withhold",
        ];
        let expected = [
            "delay,event=data,channel=0,at=600,link=bus,guest=a",
            "delay,event=data,channel=1,at=600,link=bus,guest=a",
            "drop,event=data,channel=1,at=3,link=bus,guest=a",
        ];
        assert_eq!(struck(&rules(&named, false, 0), |nth| nth % 2), expected);
    }

    #[test]
    fn a_seed_gives_the_same_faults_in_any_order_of_the_channels_and_so_does_their_list() {
        let random = |seed| rules(&["drop,chance=10%"], true, seed);
        let faults = struck(&random(1), |nth| nth % 2);
        assert_eq!(faults, struck(&random(1), |nth| nth / 1000));
        assert_ne!(faults, struck(&random(2), |nth| nth % 2));
        let drops = faults.iter().filter(|it| it.starts_with("drop")).count();
        assert!((150..250).contains(&drops) && faults.len() > drops, "{drops} of {}", faults.len());
        let listed = rules(&Vec::from_iter(faults.iter().map(String::as_str)), false, 9);
        assert_eq!(faults, struck(&listed, |nth| nth % 2));
    }
}
