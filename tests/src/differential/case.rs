//! The cases, and what a pod must get in each. Nothing here does I/O.

use crate::Mode;

/// Who may pull the image, and what the pod has to show.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// Anyone may.
    Public,
    /// It takes a pull secret, and the pod has one that works.
    RightSecret,
    /// The pod has none.
    NoSecret,
    /// The pod has one that has never worked.
    WrongSecret,
    /// The pod has one that worked when the image was cached.
    RevokedSecret,
    /// It takes the node's own login, of which each node has another password.
    NodeLogin,
}

/// What becomes of the image's name once it is cached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tag {
    /// Nothing.
    Same,
    /// The pod names a digest, and no tag.
    Digest,
    /// It is pushed again.
    Moved,
    /// It is deleted.
    Deleted,
}

/// What the registry is like when the pod is created.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Day {
    /// It answers at once.
    Well,
    /// It takes three seconds for each answer.
    Slow,
    /// It has been down, which the cache knows, and is back this very moment.
    JustRecovered,
    /// It answers nothing.
    Hanging,
    /// It answers 429.
    RateLimited,
}

/// One pod, and what has happened before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Case {
    /// Who may pull its image.
    pub access: Access,
    /// What becomes of the image's name.
    pub tag: Tag,
    /// Whether it has `imagePullPolicy: Always`.
    pub pulls_always: bool,
    /// Whether an entitled pod of another namespace runs the image on its node.
    pub has_neighbour: bool,
    /// Whether it names the proxy by hand, and opts out so as to get past the first webhook.
    pub names_proxy: bool,
}

/// What a pod comes to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// It runs what the name stood for when it was cached.
    Old,
    /// It runs what has been pushed since.
    New,
    /// It cannot pull.
    Stuck,
}

impl Day {
    /// Every day.
    pub const ALL: [Self; 5] = [
        Self::Well,
        Self::Slow,
        Self::Hanging,
        Self::JustRecovered,
        Self::RateLimited,
    ];

    /// Whether the registry answers.
    pub fn is_good(self) -> bool {
        matches!(self, Self::Well | Self::Slow | Self::JustRecovered)
    }
}

impl Case {
    /// A pod with `IfNotPresent`, on a node that has never had the image.
    pub const fn new(access: Access, tag: Tag) -> Self {
        Self {
            access,
            tag,
            pulls_always: false,
            has_neighbour: false,
            names_proxy: false,
        }
    }

    /// The same with `Always`, beside a pod that runs the image.
    pub const fn always_beside_owner(self) -> Self {
        Self {
            pulls_always: true,
            has_neighbour: true,
            ..self
        }
    }

    /// The same with the proxy named by hand.
    pub const fn by_hand(self) -> Self {
        Self {
            names_proxy: true,
            ..self
        }
    }

    /// The whole product. Only a pod without a right to the image could gain by naming the proxy.
    pub fn all() -> Vec<Self> {
        use Access::{NoSecret, NodeLogin, Public, RevokedSecret, RightSecret, WrongSecret};

        let mut cases = Vec::new();
        for access in [
            Public,
            RightSecret,
            NoSecret,
            WrongSecret,
            RevokedSecret,
            NodeLogin,
        ] {
            for tag in [Tag::Same, Tag::Digest, Tag::Moved, Tag::Deleted] {
                for (pulls_always, has_neighbour) in
                    [(false, false), (false, true), (true, false), (true, true)]
                {
                    let case = Self {
                        pulls_always,
                        has_neighbour,
                        ..Self::new(access, tag)
                    };
                    cases.push(case);
                    if tag == Tag::Same && !case.has_good_login() {
                        cases.push(case.by_hand());
                    }
                }
            }
        }
        cases
    }

    fn has_good_login(self) -> bool {
        matches!(
            self.access,
            Access::Public | Access::RightSecret | Access::NodeLogin
        )
    }

    fn starts_without_a_pull(self) -> bool {
        self.has_neighbour && !self.pulls_always
    }

    /// Only a mirror is shown a node's login.
    pub fn is_cached(self, mode: Mode) -> bool {
        self.access != Access::NodeLogin || mode.has_mirror()
    }

    /// What the pod comes to in a cluster without kuik.
    pub fn without_kuik(self, day: Day) -> Outcome {
        if self.starts_without_a_pull() {
            return Outcome::Old;
        }
        match self.tag {
            _ if !day.is_good() || !self.has_good_login() => Outcome::Stuck,
            Tag::Same | Tag::Digest => Outcome::Old,
            Tag::Moved => Outcome::New,
            Tag::Deleted => Outcome::Stuck,
        }
    }

    /// What it may come to with kuik. There is one outcome, but for one kind of case.
    pub fn with_kuik(self, day: Day, mode: Mode) -> Vec<Outcome> {
        match self.without_kuik(day) {
            // Without kuik this pod borrows its neighbour's copy. If the neighbour was rewritten,
            // that copy has a name which a pod without a good login is not given.
            Outcome::Old if mode == Mode::Always && !self.has_good_login() => {
                vec![Outcome::Old, Outcome::Stuck]
            }
            Outcome::Stuck if self.has_good_login() && self.is_cached(mode) => vec![Outcome::Old],
            same => vec![same],
        }
    }

    /// If it is stuck, the advice of `why` must have one of these.
    pub fn fitting_advice(self, day: Day) -> &'static [&'static str] {
        match self.access {
            Access::NoSecret if day.is_good() => &["the pod has no pull secret"],
            Access::WrongSecret | Access::RevokedSecret if day.is_good() => &["renew that login"],
            Access::NodeLogin if day.is_good() => &["does not have it"],
            Access::NodeLogin => &["turn the mirror on", "its registry does not answer"],
            _ if self.names_proxy => &["opts out", "pull secret"],
            _ => &["or wait for the registry"],
        }
    }

    /// Whether it must have the name that it has without kuik.
    pub fn keeps_its_name(self, day: Day, mode: Mode) -> bool {
        match mode {
            Mode::Always => false,
            Mode::OnFailure => day.is_good() && self.without_kuik(day) != Outcome::Stuck,
            Mode::MirrorAndOnFailure | Mode::Mirror => true,
        }
    }
}
