use ferry_wire::fields::{Field, Reader, Writer, encoded};
use ferry_wire::{NodeId, WireError, wire_struct};
use uuid::Uuid;

wire_struct! {
    /// Where clients reach one of a broker's listeners.
    #[derive(Debug)]
    pub struct Endpoint {
        pub listener: String,
        pub host: String,
        pub port: u16,
        pub security_protocol: i16,
    }

    #[derive(Debug)]
    pub struct BrokerFeature {
        pub name: String,
        pub min: i16,
        pub max: i16,
    }

    #[derive(Debug)]
    pub struct BrokerRemoval {
        pub id: NodeId,
        pub epoch: i64,
    }
}

/// Kafka's `RegisterBrokerRecord`, and a broker's entry in the image.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Broker {
    pub id: NodeId,
    /// An id that is new at each start of the process.
    pub incarnation: Uuid,
    pub epoch: i64,
    pub endpoints: Vec<Endpoint>,
    pub features: Vec<BrokerFeature>,
    pub rack: Option<String>,
    pub fenced: bool,
    pub in_controlled_shutdown: bool,
    pub log_dirs: Vec<Uuid>,
}

impl Broker {
    pub fn supports(&self, feature: &str, level: i16) -> bool {
        self.features.iter().any(|own| own.name == feature && (own.min..=own.max).contains(&level))
    }

    pub fn endpoint(&self, listener: &str) -> Option<&Endpoint> {
        self.endpoints.iter().find(|endpoint| endpoint.listener == listener)
    }
}

impl Field for Broker {
    fn write(&self, out: &mut Writer) {
        let migrating_from_zookeeper = false;
        out.put(&self.id).put(&migrating_from_zookeeper).put(&self.incarnation).put(&self.epoch);
        out.put(&self.endpoints).put(&self.features).put(&self.rack);
        out.put(&self.fenced).put(&self.in_controlled_shutdown);
        out.tags(&[(0, (!self.log_dirs.is_empty()).then(|| encoded(&self.log_dirs)))]);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let id = input.get()?;
        let _migrating_from_zookeeper: bool = input.get()?;
        let mut broker = Self {
            id,
            incarnation: input.get()?,
            epoch: input.get()?,
            endpoints: input.get()?,
            features: input.get()?,
            rack: input.get()?,
            fenced: input.get()?,
            in_controlled_shutdown: input.get()?,
            log_dirs: Vec::new(),
        };
        input.tags(|tag, field| {
            if tag == 0 {
                broker.log_dirs = field.get()?;
            }
            Ok(())
        })?;
        Ok(broker)
    }
}

/// Kafka's `BrokerRegistrationChangeRecord`.
#[derive(Debug, Clone, PartialEq)]
pub struct BrokerChange {
    pub id: NodeId,
    pub epoch: i64,
    pub fenced: Option<bool>,
    /// True begins a controlled shutdown. False leaves the broker as it is.
    pub in_controlled_shutdown: bool,
    /// The folders that are left after one has failed. Only Apache Kafka's brokers go on then.
    pub log_dirs: Option<Vec<Uuid>>,
}

const FENCE: i8 = 1;
const UNFENCE: i8 = -1;

impl Field for BrokerChange {
    fn write(&self, out: &mut Writer) {
        let fenced = self.fenced.map(|fenced| encoded(if fenced { &FENCE } else { &UNFENCE }));
        let shutting_down = self.in_controlled_shutdown.then(|| encoded(&true));
        let log_dirs = self.log_dirs.as_ref().map(encoded);
        out.put(&self.id).put(&self.epoch).tags(&[(0, fenced), (1, shutting_down), (2, log_dirs)]);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let mut change = Self {
            id: input.get()?,
            epoch: input.get()?,
            fenced: None,
            in_controlled_shutdown: false,
            log_dirs: None,
        };
        input.tags(|tag, field| match tag {
            0 => field.get().map(|code: i8| change.fenced = (code != 0).then_some(code == FENCE)),
            1 => field.get().map(|flag| change.in_controlled_shutdown = flag),
            2 => field.get().map(|folders| change.log_dirs = folders),
            _ => Err(WireError::malformed(format!("broker change tag {tag} is not supported"))),
        })?;
        Ok(change)
    }
}
