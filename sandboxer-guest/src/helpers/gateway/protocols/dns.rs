//! A workload's DNS queries, and the answers that the gateway makes up.

use std::net::{IpAddr, Ipv4Addr};

use simple_dns::rdata::{OPT, RData};
use simple_dns::{
    CLASS, Name, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE,
};

use crate::plan::egress::Host;

/// A query has one question, and little else.
pub const MAX_QUERY: usize = 1024;
/// What fits in one packet on any link.
pub const MAX_DATAGRAM: u16 = 1232;
pub const HEADER: usize = 12;
const TTL_SECONDS: u32 = 60;

pub struct Query {
    id: u16,
    question: Question<'static>,
    has_edns: bool,
}

/// What a query asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Ipv4,
    /// Another record that leads to a server's addresses.
    OtherAddress,
    Other,
}

impl Query {
    /// A query of the gateway's own.
    pub fn new(id: u16, name: &str, kind: TYPE) -> Self {
        let name = Name::new_unchecked(name).into_owned();
        Self {
            id,
            question: Question::new(name, kind.into(), CLASS::IN.into(), false),
            has_edns: false,
        }
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut bytes = bytes.get(..MAX_QUERY).unwrap_or(bytes).to_vec();
        // The library refuses a type that it has no name for, such as SSHFP, so it is shown another.
        let name_end = HEADER + bytes.get(HEADER..)?.iter().position(|byte| *byte == 0)?;
        let field = bytes.get_mut(name_end + 1..)?.first_chunk_mut()?;
        let number = u16::from_be_bytes(std::mem::replace(field, u16::from(TYPE::A).to_be_bytes()));
        let qtype = QTYPE::try_from(number).unwrap_or(QTYPE::TYPE(TYPE::Unknown(number)));

        let packet = Packet::parse(&bytes).ok()?;
        let [question] = &packet.questions[..] else { return None };
        let is_query =
            packet.opcode() == OPCODE::StandardQuery && !packet.has_flags(PacketFlag::RESPONSE);
        let is_transfer = matches!(qtype, QTYPE::AXFR | QTYPE::IXFR);
        (is_query && !is_transfer && question.qclass == CLASS::IN.into()).then(|| Self {
            id: packet.id(),
            question: Question { qtype, ..question.clone().into_owned() },
            has_edns: packet.opt().is_some(),
        })
    }

    /// The name, unless no host could have it.
    pub fn name(&self) -> Option<String> {
        // A dot within a label would make the name seem to lie in another domain.
        let label = |bytes| str::from_utf8(bytes).ok().filter(|label| !label.contains('.'));
        let labels: Vec<_> = self.question.qname.as_bytes().map(label).collect::<Option<_>>()?;
        match Host::parse(&labels.join("."))? {
            Host::Name(name) => Some(name),
            Host::Address(_) => None,
        }
    }

    pub fn kind(&self) -> Kind {
        match self.question.qtype {
            QTYPE::TYPE(TYPE::A) => Kind::Ipv4,
            QTYPE::TYPE(TYPE::AAAA | TYPE::HTTPS | TYPE::SVCB) | QTYPE::ANY => Kind::OtherAddress,
            _ => Kind::Other,
        }
    }

    /// The question alone, for the host's name server.
    pub fn onward(&self) -> Option<Vec<u8>> {
        self.complete(Packet::new_query(self.id))
    }

    /// An answer with this code, and with one address or none.
    pub fn answer(&self, code: RCODE, address: Option<Ipv4Addr>) -> Option<Vec<u8>> {
        let mut packet = Packet::new_reply(self.id);
        packet.set_flags(PacketFlag::RECURSION_AVAILABLE);
        *packet.rcode_mut() = code;
        packet.answers.extend(address.map(|address| {
            let name = self.question.qname.clone();
            ResourceRecord::new(name, CLASS::IN, TTL_SECONDS, RData::A(address.into()))
        }));
        self.complete(packet)
    }

    fn complete(&self, mut packet: Packet<'static>) -> Option<Vec<u8>> {
        packet.set_flags(PacketFlag::RECURSION_DESIRED);
        packet.questions.push(self.question.clone());
        *packet.opt_mut() = self.has_edns.then(|| OPT {
            opt_codes: Vec::new(),
            udp_packet_size: MAX_DATAGRAM,
            version: 0,
        });
        packet.build_bytes_vec_compressed().ok()
    }
}

/// Whether a name server could not, or would not, say.
pub fn is_failure(answer: &[u8]) -> bool {
    let code = simple_dns::header_buffer::rcode(answer);
    !matches!(code, Ok(RCODE::NoError | RCODE::NameError))
}

/// Whether the answer did not fit in a datagram.
pub fn is_truncated(answer: &[u8]) -> bool {
    simple_dns::header_buffer::has_flags(answer, PacketFlag::TRUNCATION).unwrap_or(false)
}

/// The addresses in a name server's answer.
pub fn addresses(answer: &[u8]) -> Vec<IpAddr> {
    let records = Packet::parse(answer).map(|packet| packet.answers).unwrap_or_default();
    let address = |record: ResourceRecord| match record.rdata {
        RData::A(data) => Some(IpAddr::V4(data.address.into())),
        RData::AAAA(data) => Some(IpAddr::V6(data.address.into())),
        _ => None,
    };
    records.into_iter().filter_map(address).collect()
}

#[test]
fn a_name_is_read_by_its_labels() {
    let query =
        |name: &[u8]| [&[0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], name, &[0, 0, 1, 0, 1]].concat();
    let plain = Query::parse(&query(b"\x01a\x04PyPI\x03org")).unwrap();
    assert_eq!((plain.name().unwrap(), plain.kind()), ("a.pypi.org".into(), Kind::Ipv4));
    assert_eq!(plain.onward().unwrap(), query(b"\x01a\x04PyPI\x03org"));
    let answer = plain.answer(RCODE::NoError, Some([198, 18, 0, 1].into())).unwrap();
    assert_eq!(addresses(&answer), [IpAddr::from([198, 18, 0, 1])]);
    assert!(Query::parse(&answer).is_none() && !is_failure(&answer));
    let mut sshfp = query(b"\x01a");
    sshfp[16] = 44;
    assert_eq!(Query::parse(&sshfp).unwrap().onward().unwrap(), sshfp);
    assert_eq!(Query::parse(&query(b"\x06a.pypi\x03org")).unwrap().name(), None);
}
