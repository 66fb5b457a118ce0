//! The host and its interface: what a bug report needs to know, and whether the link is up.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use warmwire_host::network::{Network, RouteQuery};

use crate::ethtool;

#[derive(Serialize, Deserialize)]
pub struct Description {
    pub kernel: String,
    pub address: IpAddr,
    pub interface: String,
    pub driver: Option<String>,
    pub driver_version: Option<String>,
    pub firmware: Option<String>,
    /// That of the route to the other host.
    pub mtu: u32,
    /// Those that are on for the kernel's own traffic.
    pub offloads: Vec<String>,
    /// Why the library would not use the interface.
    pub unsuitable: Option<String>,
}

pub fn describe(local: Option<IpAddr>, peer: IpAddr) -> anyhow::Result<Description> {
    let mut network = Network::open().context("cannot read the host's network")?;
    let query = RouteQuery {
        source: local,
        ..RouteQuery::to(peer)
    };
    let route = network.route(&query).with_context(|| match local {
        Some(local) => format!("cannot reach {peer} from {local}"),
        None => format!("cannot reach {peer}"),
    })?;
    let link = network
        .link(route.interface)
        .context("the interface is gone")?;
    let interface = link.interface.name.clone();
    // The driver of a VLAN or a bond says nothing about the card.
    let ports = network.underlay(route.interface).map(|it| it.ports);
    let port = ports.iter().flatten().find(|port| port.is_active);
    let port = port.map_or(&interface, |port| &port.interface.name);
    let [driver, driver_version, firmware] = ethtool::driver(port)
        .map(|driver| [driver.name, driver.version, driver.firmware])
        .unwrap_or_default()
        .map(|text| Some(text).filter(|text| !text.is_empty()));
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease")
        .context("cannot read the kernel's version")?;
    Ok(Description {
        kernel: kernel.trim().into(),
        address: route.source,
        driver,
        driver_version,
        firmware,
        mtu: route.mtu,
        offloads: ethtool::offloads(&interface),
        unsuitable: link.unsuitable.as_ref().map(ToString::to_string),
        interface,
    })
}

pub fn await_link(interface: &str, timeout: Duration) -> anyhow::Result<()> {
    let mut network = Network::open().context("cannot read the host's network")?;
    let start = Instant::now();
    while !network
        .links()
        .any(|link| link.interface.name == interface && link.up)
    {
        let seconds = timeout.as_secs();
        ensure!(
            start.elapsed() < timeout,
            "{interface} has had no carrier for {seconds} s"
        );
        std::thread::sleep(Duration::from_millis(20));
        network.refresh();
    }
    Ok(())
}
