//! What judging a connect by the firewall's rules costs.

use warmwire_harness::{Backend, SERVER_V4};

use crate::figure::Figure;
use crate::figure::Target::AtMost;
use crate::plan::{Core, PORT, Plan, assert_carried, for_latency, numbers, pair};

const CONNECTS: u64 = 2000;

/// A stateful firewall, a rule on ports that every packet meets, and services as kube-proxy has them.
const SERVICES: &str = r#"{
    echo '*nat'; echo ':SERVICES -'; echo '-A OUTPUT -j SERVICES'
    seq 5000 | awk '{
        printf ":S%d -\n-A S%d -p tcp -j DNAT --to-destination 203.0.113.2:80\n", $1, $1
        printf "-A SERVICES -d 203.0.113.1 -p tcp --dport %d -j S%d\n", $1, $1
    }'
    echo COMMIT; echo '*filter'; echo ':INPUT DROP'
    echo '-A INPUT -p tcp --dport 22 -j REJECT'; echo '-A INPUT -i lo -j ACCEPT'
    echo '-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT'; echo COMMIT
} | iptables-nft-restore"#;
const RECORDS_SYNS: &str = "iptables-nft -A OUTPUT -p tcp --syn -m recent --set";

pub fn connects(plan: &Plan) -> Vec<Figure> {
    let ours = plan.backend();
    let contenders = [
        (ours, "true"),
        (ours, SERVICES),
        (Backend::Kernel, RECORDS_SYNS),
        (ours, RECORDS_SYNS),
    ];
    let [[bare], [judged], [kernel], [left]] = plan.alternate(contenders, |(backend, rules)| {
        let net = pair(ours);
        net.client.sh(rules);
        let carrier = match rules {
            RECORDS_SYNS => Backend::Kernel,
            _ => backend,
        };
        let mut server = plan.probe(&net.server, carrier, Core::Server, "echo");
        let _server = net.server.serve(for_latency(&mut server), PORT);
        let words = format!("connects {SERVER_V4} {CONNECTS}");
        let mut client = plan.probe(&net.client, backend, Core::Client, &words);
        let median = numbers(for_latency(&mut client));
        assert_carried(carrier, &net.client, CONNECTS);
        median
    });
    vec![
        Figure::new(plan.name("connect behind 10,000 rules"), "us", &judged)
            .beside("behind none", &bare)
            .target(AtMost(1.2)),
        Figure::new(plan.name("connect that the firewall must see"), "us", &left)
            .beside("kernel", &kernel)
            .target(AtMost(1.15)),
    ]
}
