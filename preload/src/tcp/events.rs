//! What TCP does about the engine's news.

use warmwire_host::network::Changes;

use super::lane::asymmetry;
use super::{Tcp, cache_warming, listener, take_over};
use crate::descriptors::Reason;
use crate::transport::Event;

pub fn handle(tcp: &Tcp, event: Event) {
    match event {
        Event::Started(host) => _ = tcp.host.set(host),
        Event::WarmCaches => cache_warming::run(tcp),
        Event::Work(lane) => {
            if let Some(lane) = tcp.lane(lane.index) {
                asymmetry::find_owners(tcp, lane);
                lane.do_work();
            }
            take_over::run(tcp);
        }
        Event::Tick => listener::pass_on_unaccepted(tcp),
        Event::Sweep => {
            forget_closed(tcp);
            tcp.lanes().for_each(|lane| lane.sweep());
            take_over::run(tcp);
            // Lanes that are closed for an `exec` may open again.
            let is_over = tcp.open_host().is_some();
            let closed = tcp.all_lanes().filter(|lane| lane.is_closed() && is_over);
            closed.for_each(|lane| lane.free_ports());
            asymmetry::mirror_pools(tcp);
            // A killed worker cannot signal the others, so poll for its locks.
            listener::review(tcp);
        }
        Event::Datagrams => {}
        Event::Signalled => listener::review(tcp),
        Event::Heartbeat => listener::beat(tcp),
        Event::Network(changes) => follow_network(tcp, changes),
        Event::ConfirmNeighbours => tcp.lanes().for_each(|lane| lane.update_paths(true)),
        Event::Icmp(message) => {
            for lane in tcp.lanes() {
                let mut locked = lane.lock_for_service();
                let (state, port) = locked.parts();
                state.stack.handle_icmp(port.now, message);
            }
        }
        Event::PathMtu { .. } => {}
        Event::LaneClosed(lane, reason) => {
            if let Some(lane) = tcp.lane(lane.index) {
                lane.shut_down(reason);
                listener::review(tcp);
            }
        }
        Event::RingDropped(lane) => {
            // A failed ring may have refused the rules of the connections that had to stay.
            (tcp.lane(lane.index).into_iter()).for_each(|lane| lane.remove_flow_rules());
        }
        Event::Forking => {
            tcp.candidates.note_newest_child(u64::MAX);
            for lane in tcp.all_lanes() {
                lane.add_heir();
            }
            listener::note_fork(tcp);
        }
        Event::NewestChild(fork) => tcp.candidates.note_newest_child(fork),
        Event::Evacuate(reason) => {
            for lane in tcp.all_lanes().filter(|lane| lane.host.can_hand_off()) {
                lane.hand_off_flows(reason, |_| true);
            }
        }
        Event::Suspending => listener::step_aside(tcp),
        Event::Resumed => {
            tcp.lanes().for_each(|lane| lane.steer_or_log());
            listener::resume(tcp);
        }
        Event::Retiring(reason) => {
            forget_closed(tcp);
            listener::leave_all(tcp, reason);
        }
        Event::Ending => tcp.all_lanes().for_each(|lane| lane.close_connections()),
    }
}

fn forget_closed(tcp: &Tcp) {
    (tcp.host().into_iter()).for_each(|host| super::lane::forget_closed(host, tcp.all_lanes()));
}

fn follow_network(tcp: &Tcp, changes: Changes) {
    if changes.routes || changes.neighbours {
        tcp.lanes().for_each(|lane| lane.update_paths(false));
    }
    if changes.routes {
        // The kernel refuses a connection for which it has no address and route. Now it may have.
        for lane in tcp.all_lanes().filter(|lane| lane.is_closed()) {
            lane.hand_off_flows(Reason::RingFailed, |_| true);
            lane.remove_flow_rules();
        }
    }
    if changes.addresses || changes.links {
        tcp.lanes().for_each(|lane| lane.steer_or_log());
    }
    if changes.firewall || changes.links {
        tcp.lanes().for_each(|lane| lane.follow_firewall());
    }
    if changes.firewall || changes.links || changes.addresses {
        listener::review(tcp);
    }
}
