//! A connection's [`Options`], in half the space.

use std::time::Duration;

use crate::{Congestion, ExtraOptions, Keepalive, Options};

/// Sizes saturate at 4 GiB and times at 584 years, beyond what a socket option can express.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub no_delay: bool,
    pub cork: bool,
    pub traffic_class: u8,
    pub congestion: Congestion,
    pub hop_limit: Option<u8>,
    pub syn_retries: Option<u8>,
    pub max_segment: Option<u16>,
    pub receive_low_water: u32,
    pub extra: ExtraOptions,
    /// A bit for each of the following that is set.
    present: u8,
    sizes: [u32; 3],
    times: [u64; 4],
    keepalive_probes: u32,
}

fn narrow(size: usize) -> u32 {
    size.try_into().unwrap_or(u32::MAX)
}

impl From<&Options> for Settings {
    fn from(options: &Options) -> Self {
        let sizes = [
            options.send_buffer,
            options.receive_buffer,
            options.not_sent_low_water,
        ];
        let keepalive = options.keepalive;
        let (idle, interval) = keepalive.map(|it| (it.idle, it.interval)).unzip();
        let times = [options.user_timeout, options.defer_accept, idle, interval];
        let set = sizes
            .iter()
            .map(Option::is_some)
            .chain(times.iter().map(Option::is_some));
        Self {
            no_delay: options.no_delay,
            cork: options.cork,
            traffic_class: options.traffic_class,
            congestion: options.congestion,
            hop_limit: options.hop_limit,
            syn_retries: options.syn_retries,
            max_segment: options.max_segment,
            receive_low_water: narrow(options.receive_low_water),
            extra: ExtraOptions::default(),
            present: set.rfold(0, |bits, set| bits << 1 | u8::from(set)),
            sizes: sizes.map(|size| size.map_or(0, narrow)),
            times: times
                .map(|time| time.map_or(0, |time| time.as_nanos().min(u64::MAX.into()) as u64)),
            keepalive_probes: keepalive.map_or(0, |keepalive| keepalive.probes),
        }
    }
}

impl Settings {
    /// With other [`Options`], and the same extra ones.
    pub fn with(&self, options: &Options) -> Self {
        Self {
            extra: self.extra,
            ..options.into()
        }
    }

    #[inline(always)]
    fn size(&self, index: usize) -> Option<usize> {
        (self.present & 1 << index != 0).then_some(self.sizes[index] as usize)
    }

    fn time(&self, index: usize) -> Option<Duration> {
        (self.present & 8 << index != 0).then(|| Duration::from_nanos(self.times[index]))
    }

    pub fn send_buffer(&self) -> Option<usize> {
        self.size(0)
    }

    pub fn receive_buffer(&self) -> Option<usize> {
        self.size(1)
    }

    #[inline(always)]
    pub fn not_sent_low_water(&self) -> Option<usize> {
        self.size(2)
    }

    pub fn user_timeout(&self) -> Option<Duration> {
        self.time(0)
    }

    pub fn defer_accept(&self) -> Option<Duration> {
        self.time(1)
    }

    pub fn keepalive(&self) -> Option<Keepalive> {
        Some(Keepalive {
            idle: self.time(2)?,
            interval: self.time(3)?,
            probes: self.keepalive_probes,
        })
    }

    pub fn to_options(self) -> Options {
        Options {
            no_delay: self.no_delay,
            cork: self.cork,
            max_segment: self.max_segment,
            send_buffer: self.send_buffer(),
            receive_buffer: self.receive_buffer(),
            receive_low_water: self.receive_low_water as usize,
            not_sent_low_water: self.not_sent_low_water(),
            keepalive: self.keepalive(),
            user_timeout: self.user_timeout(),
            defer_accept: self.defer_accept(),
            syn_retries: self.syn_retries,
            congestion: self.congestion,
            traffic_class: self.traffic_class,
            hop_limit: self.hop_limit,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_read_back_unchanged() {
        let some = Options {
            receive_buffer: Some(0),
            not_sent_low_water: Some(77),
            keepalive: Some(Keepalive::default()),
            defer_accept: Some(Duration::from_millis(1500)),
            ..Options::default()
        };
        let others = Options {
            send_buffer: Some(9),
            user_timeout: Some(Duration::ZERO),
            ..Options::default()
        };
        for options in [some, others] {
            assert_eq!(Settings::from(&options).to_options(), options);
        }
    }
}
