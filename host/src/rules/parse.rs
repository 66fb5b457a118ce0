//! The grammar of `libvma.conf`.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::pattern::Endpoint;
use super::{Application, BadLine, Role, Rule, Rules, glob};

/// The ids of a program that was given none.
const DEFAULT_IDS: [&str; 2] = ["VMA_DEFAULT_APPLICATION_ID", "XLIO_DEFAULT_APPLICATION_ID"];

const JSON: &str = "this is JSON, like XLIO's newer configuration, which warmwire does not read; \
                    write the rules in the format of libvma.conf";

enum Line<'a> {
    /// Blank, or about logging.
    Irrelevant,
    Group {
        program: &'a str,
        id: &'a str,
    },
    Use {
        offload: bool,
        role: Role,
    },
}

/// The program and id of an `application-id` line.
type Group<'a> = (&'a str, &'a str);

/// Rules above the first `application-id` line are in this group too.
const EVERYONE: Group = ("*", "*");

/// Keeps the rules of the first group that is for `application`. As in libvma, a group that is
/// declared again goes on.
pub fn rules(text: &str, application: Application<'_>) -> Result<Rules, BadLine> {
    let mut rules = Rules::default();
    let (mut current, mut chosen, mut declared) = (EVERYONE, None, BTreeSet::new());
    for (line, text) in (1..).zip(text.lines()) {
        let code = text.split('#').next().unwrap_or_default();
        let words: Vec<_> = code.split_whitespace().collect();
        let parsed = parse_line(&words).map_err(|cause| BadLine { line, cause })?;
        match parsed {
            Line::Irrelevant => continue,
            Line::Group { program, id } => current = (program, id),
            Line::Use { .. } => {}
        }
        if declared.insert(current) {
            if current != EVERYONE && declared.contains(&EVERYONE) {
                rules.hidden_group.get_or_insert(line);
            }
            chosen = chosen.or_else(|| is_for(application, current).then_some(current));
        }
        if let Line::Use { offload, role } = parsed
            && (chosen == Some(current) || application.program.is_none())
        {
            let list = match role {
                Role::Server { .. } | Role::Client { .. } => &mut rules.rules,
                _ => &mut rules.for_datagrams,
            };
            list.push(Rule {
                line,
                offload,
                role,
            });
        }
    }
    Ok(rules)
}

fn is_for(application: Application<'_>, (program, id): Group) -> bool {
    let has_id = match application.id {
        Some(own) => own == id || own == "*",
        None => DEFAULT_IDS
            .iter()
            .any(|default| default.eq_ignore_ascii_case(id)),
    };
    application
        .program
        .is_none_or(|name| glob::matches(program, name) && (has_id || id == "*"))
}

fn parse_line<'a>(words: &[&'a str]) -> Result<Line<'a>, String> {
    let Some((keyword, rest)) = words.split_first() else {
        return Ok(Line::Irrelevant);
    };
    match (keyword.to_ascii_lowercase().as_str(), rest) {
        ("application-id", [program, id]) => {
            // Such a group would match nothing, and its `os` rules would be lost without a word.
            let odd = |c: char| c.is_control() || "\"'\u{fffd}".contains(c);
            if program.contains('/') || program.contains(odd) || id.contains(odd) {
                return Err(expected(
                    "a program's base name and an id, without quotes",
                    &rest.join(" "),
                ));
            }
            Ok(Line::Group { program, id })
        }
        ("application-id", _) => Err(expected("`application-id PROGRAM ID`", &words.join(" "))),
        ("use", [transport, role, ends @ ..]) if !ends.is_empty() => {
            parse_use(transport, role, ends)
        }
        ("use", _) => Err(expected(
            "`use TRANSPORT ROLE ADDRESS:PORT`",
            &words.join(" "),
        )),
        ("log", _) => check_log(rest).map(|()| Line::Irrelevant),
        (start, _) if start.starts_with('{') => Err(JSON.into()),
        _ => Err(expected("`application-id`, `use` or `log`", keyword)),
    }
}

fn parse_use(transport: &str, role: &str, ends: &[&str]) -> Result<Line<'static>, String> {
    let offload = match transport.to_ascii_lowercase().as_str() {
        "vma" | "xlio" | "warmwire" | "*" => true,
        "os" | "sdp" | "sa" => false,
        _ => return Err(expected("the transport `vma`, `xlio` or `os`", transport)),
    };
    let name = role.to_ascii_lowercase();
    let takes_two = match name.as_str() {
        "tcp_server" | "udp_sender" | "udp_receiver" => false,
        "tcp_client" | "udp_connect" => true,
        _ => {
            return Err(expected(
                "the role `tcp_server`, `tcp_client`, `udp_sender`, `udp_receiver` or `udp_connect`",
                role,
            ));
        }
    };
    let ends = join(ends)?;
    let (first, second) = match split_fields(&ends)[..] {
        [address, ports] => (endpoint(address, ports)?, Endpoint::ANY),
        [address, ports, local, local_ports] => {
            (endpoint(address, ports)?, endpoint(local, local_ports)?)
        }
        _ => {
            return Err(expected(
                "`ADDRESS:PORT`, with an IPv6 address in brackets",
                &ends,
            ));
        }
    };
    if !takes_two && second != Endpoint::ANY {
        return Err(expected(&format!("one `ADDRESS:PORT` for {name}"), &ends));
    }
    let role = match name.as_str() {
        "tcp_server" => Role::Server { local: first },
        "tcp_client" => Role::Client {
            remote: first,
            local: second,
        },
        "udp_receiver" => Role::Receiver { local: first },
        "udp_sender" => Role::Sender { remote: first },
        _ => Role::Connected {
            remote: first,
            local: second,
        },
    };
    Ok(Line::Use { offload, role })
}

/// Spaces may stand beside punctuation, but must not run two numbers together.
fn join(words: &[&str]) -> Result<String, String> {
    const PUNCTUATION: [char; 3] = [':', '/', '-'];
    match words
        .windows(2)
        .find(|pair| !pair[0].ends_with(PUNCTUATION) && !pair[1].starts_with(PUNCTUATION))
    {
        Some(pair) => Err(expected("`:` or the end of the line", pair[1])),
        None => Ok(words.concat()),
    }
}

/// Splits at the colons outside brackets.
fn split_fields(text: &str) -> Vec<&str> {
    let mut inside = false;
    let is_separator = |c| {
        inside = c == '[' || inside && c != ']';
        c == ':' && !inside
    };
    text.split(is_separator).collect()
}

fn endpoint(address: &str, ports: &str) -> Result<Endpoint, String> {
    let network = match address {
        "*" => None,
        _ => Some(
            network(address)
                .ok_or_else(|| expected("`*`, or an address with an optional /prefix", address))?,
        ),
    };
    let ports = port_range(ports)
        .ok_or_else(|| expected("`*`, a port or a rising range of ports", ports))?;
    Ok(Endpoint { network, ports })
}

fn network(text: &str) -> Option<(IpAddr, u32)> {
    let (address, prefix) = text
        .split_once('/')
        .map_or((text, None), |(address, prefix)| (address, Some(prefix)));
    let (address, bits) = match address.strip_prefix('[') {
        Some(rest) => (IpAddr::V6(rest.strip_suffix(']')?.parse().ok()?), 128),
        None => (IpAddr::V4(address.parse().ok()?), 32),
    };
    let len = prefix.map_or(Some(bits), number)?;
    (len <= bits).then_some((address, len.into()))
}

fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    if text == "*" {
        return Some(Endpoint::ANY.ports);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
}

/// A leading zero may have meant octal.
fn number(text: &str) -> Option<u16> {
    let plain =
        text.bytes().all(|byte| byte.is_ascii_digit()) && (text == "0" || !text.starts_with('0'));
    text.parse().ok().filter(|_| plain)
}

/// Logging lines have no effect, but a rule that lost its line break must not hide in one.
fn check_log(words: &[&str]) -> Result<(), String> {
    let lower: Vec<_> = words.iter().map(|word| word.to_ascii_lowercase()).collect();
    let lower: Vec<_> = lower.iter().map(String::as_str).collect();
    let mut rest = &lower[..];
    loop {
        rest = match rest {
            [] => return Ok(()),
            ["destination", "stderr" | "ystderr" | "syslog", rest @ ..]
            | ["destination", "file" | "yfile", _, rest @ ..] => rest,
            ["min-level", level, rest @ ..] if number(level).is_some() => rest,
            _ => {
                return Err(expected(
                    "`destination WHERE` or `min-level NUMBER`",
                    &rest.join(" "),
                ));
            }
        };
    }
}

fn expected(wanted: &str, found: &str) -> String {
    format!(
        "expected {wanted}, found \"{}\"",
        crate::settings::excerpt(found.as_ref())
    )
}
