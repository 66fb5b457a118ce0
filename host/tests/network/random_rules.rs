//! Seeded random firewall rules, in the words of `nft` and of `iptables`.

use fastrand::Rng;

pub const SERVER_PORTS: [u16; 3] = [7000, 7001, 7002];
/// User chains. A rule jumps only to a later one.
const CHAINS: usize = 3;
const HOOKS: [&str; 4] = ["prerouting", "input", "output", "postrouting"];

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

/// Fills in the words that start with `%`.
fn fill(random: &mut Rng, text: &str, ipv6: bool) -> String {
    let mut text = text.replace("%ip", if ipv6 { "ip6" } else { "ip" });
    let by_family = |v4, v6| if ipv6 { v6 } else { v4 };
    let words: [(&str, &[&str]); 10] = [
        (
            "%host",
            by_family(
                &[
                    "198.51.100.1",
                    "198.51.100.2",
                    "198.51.100.130",
                    "203.0.113.2",
                ],
                &[
                    "2001:db8::1",
                    "2001:db8::2",
                    "2001:db8::130",
                    "2001:db8:1::2",
                ],
            ),
        ),
        (
            "%net",
            by_family(
                &[
                    "198.51.100.0/24",
                    "198.51.100.128/25",
                    "198.51.100.0/31",
                    "203.0.113.0/28",
                ],
                &[
                    "2001:db8::/64",
                    "2001:db8::100/120",
                    "2001:db8::/127",
                    "2001:db8:1::/49",
                ],
            ),
        ),
        (
            "%span",
            by_family(
                &[
                    "198.51.100.2-198.51.100.129",
                    "198.51.100.3-198.51.100.130",
                    "198.51.100.131-203.0.113.1",
                    "198.51.100.0-198.51.100.1",
                ],
                &[
                    "2001:db8::2-2001:db8::12f",
                    "2001:db8::3-2001:db8::130",
                    "2001:db8::131-2001:db8:1::1",
                    "2001:db8::-2001:db8::1",
                ],
            ),
        ),
        ("%port", &["22", "7000", "7001", "7002"]),
        ("%low", &["1", "7001", "40000", "40100"]),
        ("%high", &["40130", "40255", "40300", "65535"]),
        ("%dev", &["eth0", "eth1", "lo"]),
        ("%end", &["s", "d"]),
        ("%side", &["src", "dst"]),
        ("%not", &["", "", "", "NOT"]),
    ];
    for (word, choices) in words {
        while text.contains(word) {
            text = text.replacen(word, pick(random, choices), 1);
        }
    }
    text
}

const NFT_MATCHES: &[&str] = &[
    "%ip %endaddr %not %host",
    "%ip %endaddr %not %net",
    "%ip %endaddr %not %span",
    "%ip %endaddr %not { %host, %host }",
    "%ip %endaddr %not @%ipnets",
    "%ip %endaddr . tcp %endport %not @%ippairs",
    "%ip %endaddr . tcp %endport { %net . 7001-7002 }",
    "tcp %endport %not %port",
    "tcp %endport %not %low-%high",
    "tcp %endport %not { 22, 7000-7001, 40200-40299 }",
    "tcp %endport %not @ports",
    "tcp %endport < %low",
    "tcp %endport <= %port",
    "tcp %endport > %port",
    "tcp %endport >= %low",
    "tcp sport %port tcp dport %low-%high",
    "udp dport %port",
    "meta l4proto %not { udp, icmp }",
    "meta nfproto %not ipv6",
    "iifname %not %dev",
    "oifname %not %dev",
    "iifname \"eth*\"",
    "iif %not { %dev, lo }",
    "oif %not %dev",
    "ct state %not new",
    "ct state established,related",
    "ct state { invalid, untracked }",
    "ct status dnat",
    "ct mark %not 0",
    "ct direction reply",
    "meta mark %not 0-3",
    "meta mark & 4 == 4",
    "meta pkttype %not host",
    "tcp flags & (fin|syn|rst|ack) == syn",
    "tcp flags & (syn|ack) == syn|ack",
    "tcp flags & (fin|syn) == fin|syn",
    "tcp flags & fin == fin",
    "fib %endaddr type %not local",
    "exthdr frag exists",
    "ip frag-off & 0x1fff != 0",
    "limit rate 1/hour burst 2 packets",
    "numgen inc mod 3 == 0",
    "meta length > 200",
    "meta skuid 0",
];

/// A whole ruleset, and then a change to it.
pub fn nft(random: &mut Rng) -> [String; 2] {
    let mut script = String::from("add table inet t\n");
    for ipv6 in [false, true] {
        let kind = if ipv6 { "ipv6_addr" } else { "ipv4_addr" };
        let sets = format!(
            "add set inet t %ipnets {{ type {kind}; flags interval; elements = {{ %net }}; }}
             add set inet t %ippairs {{ type {kind} . inet_service; elements = {{ %host . %port }}; }}\n"
        );
        script += &fill(random, &sets, ipv6);
    }
    script += "add set inet t ports { type inet_service; elements = { 22 }; }\n";
    (0..CHAINS).for_each(|chain| script += &format!("add chain inet t c{chain}\n"));
    for hook in HOOKS {
        let priority = pick(random, &["-300", "-150", "0", "0", "10"]);
        let policy = if random.u8(..8) == 0 {
            "drop"
        } else {
            "accept"
        };
        let translation = match hook {
            "prerouting" | "output" => "tcp dport %port redirect to 7009",
            _ => "tcp dport %port snat ip to 198.51.100.9",
        };
        script += &format!(
            "add chain inet t {hook} {{ type filter hook {hook} priority {priority}; policy {policy}; }}
             add rule inet t {hook} meta l4proto != tcp accept
             add chain inet t nat-{hook} {{ type nat hook {hook} priority 0; }}\n"
        );
        if random.u8(..6) == 0 {
            script += &fill(
                random,
                &format!("add rule inet t nat-{hook} {translation}\n"),
                false,
            );
        }
    }
    (0..random.usize(4..14)).for_each(|_| script += &nft_rule(random, "add"));
    let element =
        "add element inet t ports { %port }; add element inet t %ippairs { %host . %port }\n";
    let ipv6 = random.bool();
    [
        script,
        fill(random, element, ipv6) + &nft_rule(random, "insert"),
    ]
}

fn nft_rule(random: &mut Rng, verb: &str) -> String {
    let place = random.usize(..HOOKS.len() + CHAINS);
    let (chain, next) = match place.checked_sub(HOOKS.len()) {
        None => (HOOKS[place].to_owned(), 0),
        Some(chain) => (format!("c{chain}"), chain + 1),
    };
    let onward = match random.usize(next..=CHAINS) {
        CHAINS => "return".to_owned(),
        later => format!("{} c{later}", pick(random, &["jump", "jump", "goto"])),
    };
    let map =
        format!("tcp %endport vmap {{ 7000 : drop, 7001-7002 : {onward}, 40200-40299 : accept }}");
    let states =
        format!("ct state vmap {{ established : accept, invalid : drop, new : {onward} }}");
    let rejects = if matches!(place, 1 | 2) {
        "reject"
    } else {
        "drop"
    };
    let action = pick(
        random,
        &[
            "accept",
            "accept",
            "drop",
            "drop",
            rejects,
            &onward,
            &onward,
            &map,
            &states,
            "counter",
            "notrack",
            "meta mark set 1",
            "ct mark set meta mark",
            "meta mark set ct mark",
        ],
    );
    // `nft` refuses some pairs, so a second match is one that goes with any.
    let first = pick(random, NFT_MATCHES);
    let second = pick(
        random,
        &[
            "",
            "",
            "ct state new",
            "iifname %not %dev",
            "oifname %not %dev",
        ],
    );
    let action = if first.contains("udp") {
        "drop"
    } else {
        action
    };
    let (rule, ipv6) = (
        format!("{verb} rule inet t {chain} {first} {second} {action}\n"),
        random.bool(),
    );
    fill(random, &rule, ipv6).replace("NOT", "!=")
}

const IPTABLES_MATCHES: &[&str] = &[
    "%not -%end %host",
    "%not -%end %net",
    "-m iprange %not --%side-range %span",
    "%not --%endport %port",
    "%not --%endport %low:%high",
    "-m multiport %not --%endports 22,7001:7002,40200:40299",
    "-m multiport %not --ports %port,80",
    "%not --syn",
    "--tcp-flags FIN,SYN FIN,SYN",
    "--tcp-flags ALL NONE",
    "--tcp-flags FIN FIN",
    "-m conntrack %not --ctstate NEW",
    "-m conntrack --ctstate RELATED,ESTABLISHED",
    "-m conntrack %not --ctstate INVALID,UNTRACKED,DNAT",
    "-m conntrack --ctdir REPLY",
    "-m state %not --state ESTABLISHED",
    "-m addrtype %not --%side-type LOCAL",
    "-m addrtype %not --%side-type UNICAST",
    "-m addrtype --dst-type MULTICAST",
    "-m mark %not --mark 0/1",
    "-m connmark %not --mark 0",
    "-m set %not --match-set %ipnets %side",
    "-m set %not --match-set %iphosts %side",
    "-m comment --comment words",
    "-m limit --limit 1/hour --limit-burst 2",
    "-m statistic --mode nth --every 3 --packet 0",
    "-m length --length 200:",
    "-m recent --set",
    "-m recent --rcheck",
];

/// The same for `iptables-VARIANT`, as shell scripts.
pub fn iptables(random: &mut Rng, variant: &str) -> [String; 2] {
    let mut scripts = [String::new(), String::new()];
    for ipv6 in [false, true] {
        let (six, family) = if ipv6 { ("6", "inet6") } else { ("", "inet") };
        let command = format!("ip{six}tables-{variant}");
        let mut script = format!(
            "ipset -exist restore <<END
create %ipnets hash:net family {family}
create %iphosts hash:ip family {family}
flush %ipnets\nflush %iphosts\nadd %ipnets %net\nadd %ipnets %net\nEND
{command}-restore -w <<END\n*raw\n"
        );
        if random.u8(..4) == 0 {
            let port = pick(random, &["", "--%endport %port"]);
            script += &format!(
                "-A PREROUTING -p tcp {port} -j NOTRACK\n-A OUTPUT -p tcp {port} -j NOTRACK\n"
            );
        }
        script += "COMMIT\n*mangle\n";
        for hook in HOOKS.map(str::to_uppercase) {
            let target = pick(
                random,
                &["DROP", "MARK --set-mark 1", "CONNMARK --restore-mark"],
            );
            if random.u8(..4) == 0 {
                script += &format!(
                    "-A {hook} -p tcp {} -j {target}\n",
                    pick(random, IPTABLES_MATCHES)
                );
            }
        }
        script += "COMMIT\n*nat\n";
        for hook in ["PREROUTING", "OUTPUT"] {
            if random.u8(..4) == 0 {
                let test = pick(random, IPTABLES_MATCHES);
                script += &format!("-A {hook} -p tcp {test} -j REDIRECT --to-ports 7009\n");
            }
        }
        script += "COMMIT\n*filter\n";
        for hook in ["INPUT", "OUTPUT"] {
            let policy = if random.u8(..5) == 0 {
                "DROP"
            } else {
                "ACCEPT"
            };
            script += &format!(":{hook} {policy}\n-A {hook} ! -p tcp -j ACCEPT\n");
        }
        (0..CHAINS).for_each(|chain| script += &format!(":c{chain} -\n"));
        (0..random.usize(3..10)).for_each(|_| script += &format!("-A {}\n", iptables_rule(random)));
        script += "COMMIT\nEND\n";
        let change = format!(
            "ipset add %iphosts %host; {command} -w -I {}\n",
            iptables_rule(random)
        );
        for (all, part) in scripts.iter_mut().zip([script, change]) {
            *all += &fill(random, &part, ipv6).replace(" NOT ", " ! ");
        }
    }
    scripts
}

fn iptables_rule(random: &mut Rng) -> String {
    let (chain, next, device) = match random.usize(..4 + CHAINS) {
        0 | 1 => ("INPUT".to_owned(), 0, "%not -i %dev"),
        2 | 3 => ("OUTPUT".to_owned(), 0, "%not -o %dev"),
        user => (format!("c{}", user - 4), user - 3, "-i eth+"),
    };
    let onward = match random.usize(next..=CHAINS) {
        CHAINS => "-j RETURN".to_owned(),
        later => format!("{} c{later}", pick(random, &["-j", "-j", "-g"])),
    };
    let target = pick(
        random,
        &[
            "-j ACCEPT",
            "-j ACCEPT",
            "-j DROP",
            "-j REJECT",
            "-j REJECT --reject-with tcp-reset",
            &onward,
            &onward,
            "",
        ],
    );
    let device = pick(random, &["", "", device]);
    format!(
        "{chain} {device} -p tcp {} {target}",
        pick(random, IPTABLES_MATCHES)
    )
}

/// Turns either kind of script into one about UDP. Matches on multicast replace those on TCP's flags.
pub fn for_udp(script: &str) -> String {
    let changes = [
        (
            "tcp flags & (fin|syn|rst|ack) == syn",
            "meta pkttype multicast",
        ),
        (
            "tcp flags & (syn|ack) == syn|ack",
            "fib daddr type multicast",
        ),
        ("tcp flags & (fin|syn) == fin|syn", "ip daddr 224.0.0.0/4"),
        ("tcp flags & fin == fin", "tcp length > 100"),
        ("--syn", "--dport 7000:7001"),
        (
            "--tcp-flags FIN,SYN FIN,SYN",
            "-m pkttype --pkt-type multicast",
        ),
        ("--tcp-flags ALL NONE", "-m pkttype --pkt-type unicast"),
        ("--tcp-flags FIN FIN", "-m addrtype ! --dst-type MULTICAST"),
        (" --reject-with tcp-reset", ""),
        ("udp", "\0"),
        ("tcp", "udp"),
        ("\0", "tcp"),
    ];
    (changes.iter()).fold(script.into(), |script: String, (old, new)| {
        script.replace(old, new)
    })
}
