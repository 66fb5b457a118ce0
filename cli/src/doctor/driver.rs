//! An interface's driver and firmware, as `ethtool -i` gets them.

use super::finding::Finding;
use super::finding::Level::{Fine, Warning};
use crate::ethtool;

/// The oldest firmware of each mlx5 card that DPDK's manual lists for raw Ethernet queues. The
/// first number names the card.
const OLDEST_MLX5: [[u32; 3]; 10] = [
    [12, 21, 1000],
    [14, 21, 1000],
    [16, 21, 1000],
    [18, 25, 1010],
    [20, 27, 90],
    [22, 27, 90],
    [24, 28, 1002],
    [26, 27, 90],
    [28, 33, 2028],
    [32, 36, 3126],
];

pub fn examine(interface: &str) -> Vec<Finding> {
    let Some(driver) = ethtool::driver(interface) else {
        return Vec::new();
    };
    let known = (!driver.firmware.is_empty()).then(|| firmware(&driver.name, &driver.firmware));
    let text = format!("{} {}", driver.name, driver.version);
    [Finding::new(Fine, "driver", text)]
        .into_iter()
        .chain(known)
        .collect()
}

fn firmware(driver: &str, installed: &str) -> Finding {
    let numbers: Vec<u32> = installed
        .split([' ', '.'])
        .map_while(|part| part.parse().ok())
        .collect();
    let outdates =
        |oldest: &&[u32; 3]| numbers.first() == oldest.first() && numbers[..] < oldest[..];
    match OLDEST_MLX5
        .iter()
        .find(outdates)
        .filter(|_| driver == "mlx5_core")
    {
        Some([card, major, minor]) => Finding::new(
            Warning,
            "firmware",
            format!("{installed} is older than {card}.{major}.{minor:04}"),
        )
        .cure("sudo mlxfwmanager --online --update"),
        None => Finding::new(Fine, "firmware", installed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_old_mlx5_firmware_is_flagged() {
        assert_eq!(
            firmware("mlx5_core", "16.9.4000 (MT_0000000010)").level,
            Warning
        );
        assert_eq!(
            firmware("mlx5_core", "16.21.1000 (MT_0000000010)").level,
            Fine
        );
        assert_eq!(firmware("mlx5_core", "unknown").level, Fine);
        assert_eq!(firmware("ice", "16.9.4000").level, Fine);
    }
}
