//! Segments sent without a connection: resets, cookies and the ACKs of TIME_WAIT.

use super::{HEADROOM, Header, OptionBytes, Route, Sum, Template};
use crate::key::Key;
use crate::{MacAddress, Transmit};

#[derive(Clone, Copy, Debug)]
pub struct Reply {
    pub key: Key,
    pub route: Route,
    pub header: Header,
    pub options: OptionBytes,
}

impl Reply {
    /// `None` while the next hop is unknown.
    pub fn new(key: Key, route: Option<Route>, header: Header) -> Option<Self> {
        route.map(|route| Self {
            key,
            route,
            header,
            options: OptionBytes::NONE,
        })
    }

    pub fn write(&self, mac: MacAddress, offload: bool, frame: &mut [u8; HEADROOM]) -> Transmit {
        let template = Template::new(mac, &self.key, self.route);
        let layout = template.write(frame, &self.header, self.options.as_slice(), 0);
        if !offload {
            Template::finish(frame, &layout, Sum::default());
        }
        layout
    }
}
