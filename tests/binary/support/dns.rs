//! A name server that answers from a table, and remembers what it was asked.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};

pub struct NameServer {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    answers: HashMap<String, (Vec<IpAddr>, u32)>,
    ignored: Vec<(String, RecordType)>,
    questions: Vec<String>,
    is_down: bool,
}

impl NameServer {
    /// Names under `.test` are 127.0.0.1 until a test says otherwise. No others exist.
    /// Those under `.silent.test` get no answer.
    pub fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let server = Self { address: socket.local_addr().unwrap(), state: Arc::default() };
        let state = server.state.clone();
        std::thread::spawn(move || {
            let mut packet = [0; 1500];
            while let Ok((length, peer)) = socket.recv_from(&mut packet) {
                let query = Message::from_vec(&packet[..length]).unwrap();
                if let Some(response) = state.lock().unwrap().respond(&query) {
                    let _ = socket.send_to(&response.to_vec().unwrap(), peer);
                }
            }
        });
        server
    }

    /// No addresses at all means that the name does not exist.
    pub fn answer(&self, name: &str, addresses: &[&str], ttl: u32) {
        let addresses: Vec<IpAddr> = addresses.iter().map(|text| text.parse().unwrap()).collect();
        assert!(addresses.iter().all(IpAddr::is_loopback), "a broken guard must reach nothing");
        self.state.lock().unwrap().answers.insert(name.into(), (addresses, ttl));
    }

    pub fn ignore(&self, name: &str, kind: RecordType) {
        self.state.lock().unwrap().ignored.push((name.into(), kind));
    }

    #[allow(dead_code, reason = "only the soak uses it")]
    pub fn set_down(&self, is_down: bool) {
        self.state.lock().unwrap().is_down = is_down;
    }

    /// The name in each question so far.
    pub fn queries(&self) -> Vec<String> {
        self.state.lock().unwrap().questions.clone()
    }
}

impl State {
    fn respond(&mut self, query: &Message) -> Option<Message> {
        let question = query.queries[0].clone();
        let (name, kind) =
            (question.name().to_ascii().trim_end_matches('.').to_owned(), question.query_type());
        self.questions.push(name.clone());
        if self.is_down
            || name.ends_with(".silent.test")
            || self.ignored.contains(&(name.clone(), kind))
        {
            return None;
        }
        let usual = name.ends_with(".test").then(|| (vec![[127, 0, 0, 1].into()], 60));
        let (addresses, ttl) = self.answers.get(&name).cloned().or(usual).unwrap_or_default();
        let mut response = Message::response(query.metadata.id, query.metadata.op_code);
        if addresses.is_empty() {
            response.metadata.response_code = ResponseCode::NXDomain;
        }
        for data in addresses.into_iter().map(RData::from).filter(|data| data.record_type() == kind)
        {
            response.add_answer(Record::from_rdata(question.name().clone(), ttl, data));
        }
        response.add_query(question);
        Some(response)
    }
}
