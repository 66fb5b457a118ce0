//! Every backend on a veth pair between two test hosts.

/// Turns each named `fn(Backend)` into one test for each backend.
macro_rules! on_each_backend {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn packet() {
                super::$test(warmwire_ring::Backend::Packet);
            }

            #[test]
            #[cfg(feature = "verbs")]
            fn verbs() {
                super::$test(warmwire_ring::Backend::Verbs);
            }

            #[test]
            #[cfg(feature = "verbs")]
            fn cable() {
                $crate::cable::with_cable(|| super::$test(warmwire_ring::Backend::Verbs));
            }

            #[cfg(feature = "verbs")]
            warmwire_harness::on_each_connectx!(@ || super::$test(warmwire_ring::Backend::Verbs));

            #[test]
            fn xdp() {
                if warmwire_harness::Backend::Xdp.available() {
                    super::$test(warmwire_ring::Backend::Xdp);
                }
            }

            #[test]
            fn xdp_multiqueue() {
                if warmwire_harness::Backend::XdpMultiqueue.available() {
                    $crate::rig::with_queues(4, || super::$test(warmwire_ring::Backend::Xdp));
                }
            }
        }
    )+};
}

#[cfg(feature = "verbs")]
mod cable;
mod conformance;
mod datagram;
mod growth;
mod kernel_peer;
#[cfg(feature = "verbs")]
mod mlx5;
mod multicast;
#[cfg(feature = "verbs")]
mod netvsc;
mod packet;
mod rig;
mod segment;
mod short_cuts;
mod software_device;
#[cfg(feature = "verbs")]
mod stamps;
mod steering;
mod udp;
#[cfg(feature = "verbs")]
mod verbs;
mod wire;
mod xdp;
