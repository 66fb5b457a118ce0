//! The text of `docs/settings.md`.

use super::value::PROFILES;
use super::{ALL, Settings};

const INTRODUCTION: &str = "\
# Settings

<!-- Generated from host/src/settings/table.rs. To rewrite it:
     UPDATE_DOCS=1 cargo test -p warmwire-host --test settings -->

Settings are environment variables, read once when the program starts. `warmwire config` shows the
value of each and where it came from; `--json` is for scripts. A *ring* is the pair of queues through
which the library sends and receives frames on an interface.

```sh
WARMWIRE_PROFILE=latency WARMWIRE_INTERFACES=eth0,eth1 warmwire config
```

| Variable | Values | Default | Meaning |
|---|---|---|---|
";

const PROFILE_HEADING: &str = "
## Profiles

A profile only changes defaults: a variable that you set overrides it.

| Profile | For | Differs from the defaults in |
|---|---|---|
";

const SYNTAX: &str = "
## Syntax and mistakes

- Letter case does not matter, except in interface names and paths. Nor do spaces or one pair of
  quotes around a value. An empty variable counts as not set.
- Commas, semicolons or spaces separate the items of a list.
- `yes`, `on` and `true` mean `1`; `no`, `off` and `false` mean `0`.
- A bad value is reported in one line, with the valid ones, and the profile's default is used. One
  bad item makes its whole list a bad value.
- An unknown `WARMWIRE_` variable is reported, with the nearest known name.
- Some `VMA_`, `XLIO_` and `EF_` variables are understood too: see [migrating.md](migrating.md).

## Requiring offload

With `WARMWIRE_REQUIRE=all`, each refused call logs one line with the reason, and is counted as
`refused` in [the totals](command.md#totals).

| A `connect` or `listen` | With `all` |
|---|---|
| To or on loopback; a `connect` to another address of this host | Works: no card could carry it |
| That the rule file keeps on the kernel | Works. Use a rule for any exception |
| Whose handshake the kernel makes for a firewall, for a shared listener or for want of a steered port, and that the library takes over once it is busy | Works. The connection stays on the kernel while it is idle, or if the take-over fails |
| On the kernel for any other reason, such as an option, a route, a translation or a sandbox | Fails with `EPERM` |

Nothing else fails. An open connection or listener may still be handed off, `accept` returns what the
kernel has accepted, and TCP Fast Open connects by `sendto`. Alert on the totals for those. UDP and
Unix sockets are not concerned.

Neither `1` nor `all` binds a *helper*: a command without `CAP_NET_RAW` that descends from an
offloaded server which has dropped root. It runs on the kernel. The library recognises one by its
ancestors in `/proc`, so a helper that cannot see them there, or that has left them, still fails at start.

## Secure execution

A setuid, setgid or file-capability program does not trust its caller's environment, and ignores:

";

/// The manual page for the settings, in Markdown.
pub fn manual() -> String {
    let defaults = Settings::default();
    let mut page = String::from(INTRODUCTION);
    for setting in ALL {
        let (name, default) = (setting.name, setting.show(&defaults));
        page += &format!(
            "| `{name}` | {} | `{default}` | {} |\n",
            setting.values, setting.help
        );
    }

    page += PROFILE_HEADING;
    for (name, profile) in PROFILES {
        let settings = profile.settings();
        let differences: Vec<String> = ALL[1..]
            .iter()
            .filter(|setting| setting.show(&settings) != setting.show(&defaults))
            .map(|setting| format!("`{}={}`", setting.name, setting.show(&settings)))
            .collect();
        page += &format!(
            "| `{name}` | {} | {} |\n",
            profile.purpose(),
            differences.join(", ")
        );
    }

    page += SYNTAX;
    for setting in ALL.iter().filter(|setting| setting.needs_trust) {
        page += &format!("- `{}`\n", setting.name);
    }
    page
}
