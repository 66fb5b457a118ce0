//! UDP, for scripts.

use serde_json::{Value, json};
use warmwire_host::stats::{Membership, Sources, UdpCounters, UdpSocket};

use super::{lane, reason};

pub fn socket(socket: &UdpSocket) -> Value {
    json!({
        "fd": socket.fd,
        "offloaded": reason(&socket.carrier).is_none(),
        "reason": reason(&socket.carrier),
        "lane": lane(&socket.carrier),
        "local": socket.local,
        "remote": socket.remote,
        "receive_queue": socket.receive_queue,
        "received": socket.received,
        "sent": socket.sent,
        "drops": socket.drops,
        "groups": socket.groups.iter().map(group).collect::<Value>(),
    })
}

pub fn counters(counters: &UdpCounters) -> Value {
    counters.named().into_iter().collect()
}

fn group(membership: &Membership) -> Value {
    let (filter, sources) = match &membership.sources {
        Sources::Include(sources) => ("include", sources),
        Sources::Exclude(sources) => ("exclude", sources),
    };
    json!({
        "group": membership.group,
        "interface": membership.interface,
        "filter": filter,
        "sources": sources,
        "offloaded": reason(&membership.carrier).is_none(),
        "reason": reason(&membership.carrier),
        "lane": lane(&membership.carrier),
    })
}
