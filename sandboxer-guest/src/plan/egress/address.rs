//! Which addresses belong to the open internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// The blocks of IPv4 that are not the open internet.
const SPECIAL_V4: [Ipv4Net; 15] = [
    v4([0, 0, 0, 0], 8),
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([127, 0, 0, 0], 8),
    // Azure's virtual machines reach their host here.
    v4([168, 63, 129, 16], 32),
    v4([169, 254, 0, 0], 16),
    v4([172, 16, 0, 0], 12),
    v4([192, 0, 0, 0], 24),
    v4([192, 0, 2, 0], 24),
    v4([192, 88, 99, 0], 24),
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),
    v4([198, 51, 100, 0], 24),
    v4([203, 0, 113, 0], 24),
    v4([224, 0, 0, 0], 3),
];
const GLOBAL_V6: Ipv6Net = v6(0x2000, 0, 3);
/// Within [`GLOBAL_V6`]: Teredo and other protocols, 6to4, and two blocks for documentation.
const SPECIAL_V6: [Ipv6Net; 4] =
    [v6(0x2001, 0, 23), v6(0x2002, 0, 16), v6(0x2001, 0xdb8, 32), v6(0x3fff, 0, 20)];
/// An address in this block leads to the IPv4 address in its last 32 bits.
const NAT64: Ipv6Net = v6(0x64, 0xff9b, 96);

const fn v4([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

const fn v6(a: u16, b: u16, prefix: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0), prefix)
}

const fn only_v6(segments: [u16; 8]) -> Ipv6Net {
    let [a, b, c, d, e, f, g, h] = segments;
    Ipv6Net::new_assert(Ipv6Addr::new(a, b, c, d, e, f, g, h), 128)
}

/// The host itself, and the metadata services of clouds.
const GUARDED: [IpNet; 13] = [
    IpNet::V4(v4([0, 0, 0, 0], 8)),
    IpNet::V4(v4([127, 0, 0, 0], 8)),
    IpNet::V4(v4([169, 254, 0, 0], 16)),
    IpNet::V6(v6(0, 0, 127)),
    IpNet::V6(v6(0xfe80, 0, 10)),
    // Alibaba, Azure and Oracle.
    IpNet::V4(v4([100, 100, 100, 200], 32)),
    IpNet::V4(v4([168, 63, 129, 16], 32)),
    IpNet::V4(v4([192, 0, 0, 192], 32)),
    // Amazon, Google, Oracle, Akamai and Scaleway.
    IpNet::V6(v6(0xfd00, 0xec2, 32)),
    IpNet::V6(only_v6([0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254])),
    IpNet::V6(only_v6([0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe])),
    IpNet::V6(only_v6([0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1])),
    IpNet::V6(only_v6([0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42])),
];

/// Whether `range` allows `address`. A wide range does not open a guarded block that lies in it.
pub(super) fn covers(range: &IpNet, address: IpAddr) -> bool {
    let guard = GUARDED.iter().find(|block| block.contains(&address));
    range.contains(&address) && guard.is_none_or(|block| block.contains(range))
}

/// Whether the address is outside every private, link-local and other special block.
pub fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => !SPECIAL_V4.iter().any(|block| block.contains(&address)),
        IpAddr::V6(address) if NAT64.contains(&address) => {
            is_public(Ipv4Addr::from_bits(address.to_bits() as u32).into())
        }
        IpAddr::V6(address) => {
            GLOBAL_V6.contains(&address) && !SPECIAL_V6.iter().any(|block| block.contains(&address))
        }
    }
}

#[test]
fn only_the_open_internet_is_public() {
    let public = "1.1.1.1 172.32.0.1 100.128.0.1 223.255.255.255 2606:4700::1 2001:200::1 3fff:1000::1 \
        64:ff9b::101:101";
    for address in public.split_whitespace() {
        assert!(is_public(address.parse().unwrap()), "{address}");
    }
    let special = "0.0.0.0 127.0.0.2 10.0.0.6 172.31.255.255 192.168.1.1 169.254.169.254 100.100.100.200 \
        168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 64:ff9b::7f00:1 64:ff9b:1::1 \
        2002:7f00:1:: 2001::1 2001:1ff::1 2001:db8::1 3fff:fff::1 4000::1 fe80::1 fd00:ec2::254 ff02::1";
    for address in special.split_whitespace() {
        assert!(!is_public(address.parse().unwrap()), "{address}");
    }
}
