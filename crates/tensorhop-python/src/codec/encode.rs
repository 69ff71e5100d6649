//! From a Python object to a draft. Plain containers and [simple objects](super::objects) are walked
//! here; anything else sends the whole object through pickle, which alone can keep every identity.

use std::collections::hash_map::Entry;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple, PyType};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tensorhop::raw::{MAX_DEPTH, Token, View};

use super::frameworks::{self, Handler};
use super::objects::{self, Shape};
use super::segments::Segments;
use super::usual::pickles_as_usual;
use crate::arrays::array::describe_bytes;
use crate::arrays::policy::SendPolicy;
use crate::arrays::type_tags::{self, OWN_BLOCK_BYTES, PRIVATE};
use crate::runtime::cached::intern;
use crate::runtime::call::{Call, hooks};
use crate::torch::outgoing::TorchTensors;

/// What an object that has been met before became.
#[derive(Clone, Copy)]
enum Seen {
    Container,
    /// With its place among the body's `Str`, `Bytes` and `Named`.
    Text(usize),
    Tensor(usize),
}

#[derive(Default)]
pub struct Encoded<'py> {
    pub body: Vec<u8>,
    pub views: SmallVec<[View; 1]>,
    /// For each view, what keeps its memory: for a torch tensor, its storage.
    pub owners: SmallVec<[Bound<'py, PyAny>; 1]>,
    /// The torch tensors among the views.
    pub torch: TorchTensors<'py>,
    /// The objects whose identity matters, by address. Each is kept, since another thread may drop it
    /// meanwhile, and a later one would then have its address.
    seen: FxHashMap<usize, (Seen, Bound<'py, PyAny>)>,
    texts: usize,
    /// The address of the last type of tensor that the program has no reducer for.
    usual_type: usize,
    /// The classes of the simple objects so far.
    shapes: SmallVec<[(Bound<'py, PyType>, Shape); 2]>,
    /// Whether it has a name from `__main__`.
    names_main: bool,
}

/// With only its container's reference and the walk's, an object can occur nowhere else. The root can
/// recur only in a cycle, which the walk finds on its second round.
#[inline]
fn may_recur(object: &Bound<'_, PyAny>, depth: usize) -> bool {
    // SAFETY: the object is alive.
    depth > 0 && unsafe { pyo3::ffi::Py_REFCNT(object.as_ptr()) } > 2
}

impl<'py> Encoded<'py> {
    pub fn new(call: &Call<'py>, object: &Bound<'py, PyAny>, policy: SendPolicy) -> PyResult<Self> {
        if policy.replaces_torch_reducers && !pickles_as_usual(call.py.None().bind(call.py))? {
            return Self::pickled(call, object, policy, "dumps");
        }
        Self::walked(call, object, policy, 0)
    }

    /// A tensor that a pickler has met, and so has offered to the program's own hooks already.
    pub fn of_ticket(
        call: &Call<'py>,
        tensor: &Bound<'py, PyAny>,
        policy: SendPolicy,
    ) -> PyResult<Self> {
        Self::walked(call, tensor, policy, tensor.get_type_ptr() as usize)
    }

    #[inline]
    fn walked(
        call: &Call<'py>,
        object: &Bound<'py, PyAny>,
        policy: SendPolicy,
        usual_type: usize,
    ) -> PyResult<Self> {
        let mut plain = Self { body: Vec::with_capacity(64), usual_type, ..Self::default() };
        if plain.walk(object, 0)? && !plain.needs_pickle(policy)? && plain.apply(call, policy)? {
            return Ok(plain);
        }
        drop(plain);
        Self::pickled(call, object, policy, "dumps")
    }

    /// As one pickle, which the `hook` with this name makes.
    pub fn pickled(
        call: &Call<'py>,
        object: &Bound<'py, PyAny>,
        policy: SendPolicy,
        hook: &str,
    ) -> PyResult<Self> {
        let (pickle, tensors): (Bound<'_, PyBytes>, Bound<'_, PyList>) =
            hooks(call.py)?.call_method1(hook, (object, policy))?.extract()?;
        let mut pickled = Self::default();
        Token::Pickle(pickle.as_bytes()).write(&mut pickled.body);
        for tensor in tensors {
            if !pickled.add_tensor(&tensor)? {
                return Err(pyo3::exceptions::PyRuntimeError::new_err(
                    "a tensor changed while it was being sent",
                ));
            }
        }
        pickled.apply(call, policy).map(|_| pickled)
    }

    /// What `object` became, if it was met before. Otherwise it becomes `now`.
    #[inline]
    fn meet(&mut self, object: &Bound<'py, PyAny>, now: Seen) -> Option<Seen> {
        match self.seen.entry(object.as_ptr() as usize) {
            Entry::Occupied(known) => return Some(known.get().0),
            Entry::Vacant(unknown) => unknown.insert((now, object.clone())),
        };
        None
    }

    /// As in pickle, text is written once however often it occurs, and arrives as one object.
    #[inline]
    fn text<'a>(
        &mut self,
        object: &Bound<'py, PyAny>,
        token: Token<'a>,
        depth: usize,
    ) -> Token<'a> {
        if may_recur(object, depth)
            && let Some(Seen::Text(index)) = self.meet(object, Seen::Text(self.texts))
        {
            return Token::Repeat(index);
        }
        self.texts += 1;
        token
    }

    /// False if the object needs pickle.
    fn walk(&mut self, object: &Bound<'py, PyAny>, depth: usize) -> PyResult<bool> {
        let token = if let Ok(text) = object.cast_exact::<PyString>() {
            let Ok(text) = text.to_str() else { return Ok(false) };
            self.text(object, Token::Str(text.as_bytes()), depth)
        } else if let Ok(number) = object.cast_exact::<PyInt>() {
            let Ok(number) = number.extract() else { return Ok(false) };
            Token::Int(number)
        } else if let Ok(number) = object.cast_exact::<PyFloat>() {
            Token::Float(number.value())
        } else if let Ok(flag) = object.cast_exact::<PyBool>() {
            Token::Bool(flag.is_true())
        } else if object.is_none() {
            Token::None
        } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            match self.text(object, Token::Bytes(bytes.as_bytes()), depth) {
                Token::Bytes(bytes) if bytes.len() >= OWN_BLOCK_BYTES => {
                    let (view, owner) = describe_bytes(object)?;
                    self.views.push(view);
                    self.owners.push(owner);
                    Token::LongBytes(self.views.len() - 1)
                }
                token => token,
            }
        } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
            // There is only one empty tuple.
            let head = Token::Tuple(tuple.len());
            return self.walk_items(
                (!tuple.is_empty()).then_some(object),
                head,
                tuple.len(),
                tuple.iter(),
                depth,
            );
        } else if let Ok(list) = object.cast_exact::<PyList>() {
            return self.walk_items(
                Some(object),
                Token::List(list.len()),
                list.len(),
                list.iter(),
                depth,
            );
        } else if let Ok(dict) = object.cast_exact::<PyDict>() {
            // Taken at once, because an adapter's code lets other threads run and change it.
            let items: SmallVec<[_; 16]> =
                dict.iter().flat_map(|(key, value)| [key, value]).collect();
            return self.walk_items(
                Some(object),
                Token::Map(items.len() / 2),
                items.len(),
                items.into_iter(),
                depth,
            );
        } else if let Ok(frozen) = object.cast::<Segments>() {
            if self.meet(object, Seen::Container).is_some() {
                return Ok(false);
            }
            Token::Frozen(frozen.get().views().len()).write(&mut self.body);
            for view in frozen.get().views() {
                Token::Tensor(self.views.len()).write(&mut self.body);
                self.views.push(view);
                self.owners.push(object.clone());
            }
            return Ok(true);
        } else if let Some(shape) = self.shape_of(object)? {
            return self.walk_object(object, shape, depth);
        } else {
            let index = self.views.len();
            match if may_recur(object, depth) {
                self.meet(object, Seen::Tensor(index))
            } else {
                None
            } {
                Some(Seen::Tensor(known)) => Token::Tensor(known),
                None if self.add_tensor(object)? && self.is_usual(object)? => Token::Tensor(index),
                _ => return Ok(false),
            }
        };
        token.write(&mut self.body);
        Ok(true)
    }

    #[inline]
    fn shape_of(&mut self, object: &Bound<'py, PyAny>) -> PyResult<Option<Shape>> {
        if object.get_type_ptr() as usize == self.usual_type || frameworks::is_known(object) {
            return Ok(None);
        }
        let class = object.get_type();
        if let Some((_, shape)) = self.shapes.iter().find(|(known, _)| known.is(&class)) {
            return Ok(Some(*shape));
        }
        Ok(Shape::of(&class)?.inspect(|&shape| self.shapes.push((class, shape))))
    }

    fn walk_named(&mut self, object: &Bound<'py, PyAny>) -> PyResult<bool> {
        if let Some(Seen::Text(index)) = self.meet(object, Seen::Text(self.texts + 2)) {
            Token::Repeat(index).write(&mut self.body);
            return Ok(true);
        }
        let Some(names) = objects::name_of(object)? else { return Ok(false) };
        self.names_main |= names[0] == "__main__";
        Token::Named.write(&mut self.body);
        for name in names {
            Token::Str(name.to_str()?.as_bytes()).write(&mut self.body);
        }
        self.texts += 3;
        Ok(true)
    }

    fn walk_object(
        &mut self,
        object: &Bound<'py, PyAny>,
        shape: Shape,
        depth: usize,
    ) -> PyResult<bool> {
        if shape == Shape::Named {
            return self.walk_named(object);
        }
        let has_identity = !matches!(shape, Shape::Scalar(_)) && may_recur(object, depth);
        if has_identity && self.meet(object, Seen::Container).is_some() {
            return Ok(false);
        }
        let (mut arguments, mut items) = (SmallVec::<[_; 4]>::new(), Vec::new());
        let mut attributes = None;
        match shape {
            Shape::Scalar(number) => match number.value(object)? {
                Some(value) => arguments.push(value),
                None => return Ok(false),
            },
            Shape::NamedTuple => arguments.extend(object.cast::<PyTuple>()?),
            _ => attributes = Some(objects::attributes(object)?),
        }
        if let Some(attributes) = &attributes
            && attributes.cast_exact::<PyDict>().ok().is_none_or(objects::has_special_name)
        {
            return Ok(false);
        }
        if shape == Shape::OrderedDict {
            for item in object.call_method0(intern!(object.py(), "items"))?.try_iter()? {
                items.extend(item?.cast_into::<PyTuple>()?);
            }
        }
        Token::Object.write(&mut self.body);
        let (class, depth) = (object.get_type(), depth + 1);
        let head = if items.is_empty() { Token::None } else { Token::Map(items.len() / 2) };
        let count = arguments.len();
        Ok(self.walk(&class, depth)?
            && self.walk_items(None, Token::Tuple(count), count, arguments.into_iter(), depth)?
            && self.walk_items(None, head, items.len(), items.into_iter(), depth)?
            && self
                .walk(attributes.as_ref().unwrap_or(class.py().None().bind(class.py())), depth)?)
    }

    fn walk_items(
        &mut self,
        container: Option<&Bound<'py, PyAny>>,
        head: Token<'_>,
        len: usize,
        items: impl Iterator<Item = Bound<'py, PyAny>>,
        depth: usize,
    ) -> PyResult<bool> {
        let container = container.filter(|it| may_recur(it, depth));
        if depth >= MAX_DEPTH || container.and_then(|it| self.meet(it, Seen::Container)).is_some() {
            return Ok(false);
        }
        head.write(&mut self.body);
        let mut count = 0;
        for item in items {
            if !self.walk(&item, depth + 1)? {
                return Ok(false);
            }
            count += 1;
        }
        Ok(count == len)
    }

    /// False if the program has a say in how this tensor is pickled.
    #[inline]
    fn is_usual(&mut self, tensor: &Bound<'py, PyAny>) -> PyResult<bool> {
        let class = tensor.get_type_ptr() as usize;
        Ok(std::mem::replace(&mut self.usual_type, class) == class
            || pickles_as_usual(&tensor.get_type())?)
    }

    fn add_tensor(&mut self, object: &Bound<'py, PyAny>) -> PyResult<bool> {
        let Some(reader) = frameworks::reader(object)? else { return Ok(false) };
        let Some((view, owner)) = reader.describe(object)? else { return Ok(false) };
        if let Handler::Exchange(exchange) = reader {
            self.torch.push(exchange.get(), self.views.len(), object);
        }
        self.views.push(view);
        self.owners.push(owner);
        Ok(true)
    }

    /// Whether `policy` asks for something that only pickle can carry.
    #[inline]
    fn needs_pickle(&self, policy: SendPolicy) -> PyResult<bool> {
        if let Some((class, _)) = self.shapes.first() {
            let any_pickle = class.py().get_type::<PyAny>();
            if self.names_main && policy.by_value.interactive
                || policy.replaces_torch_reducers && !pickles_as_usual(&any_pickle)?
            {
                return Ok(true);
            }
        }
        Ok(policy.shares_torch_tensors && self.torch.has_empty_slice(&self.views, &self.owners)?)
    }

    /// Readies the tensors to travel as `policy` says. False if one must be left to PyTorch's own
    /// pickling.
    #[inline]
    fn apply(&mut self, call: &Call<'py>, policy: SendPolicy) -> PyResult<bool> {
        if policy.shares_only_on_request {
            self.send_unshared_arrays_by_value();
        }
        Ok(!policy.shares_torch_tensors
            || self.torch.share(call, &mut self.views, &self.owners, policy)?)
    }

    pub(super) fn send_unshared_arrays_by_value(&mut self) {
        let mut torch = self.torch.indices().peekable();
        for (index, view) in self.views.iter_mut().enumerate() {
            view.type_tag.flags |= PRIVATE;
            if torch.next_if_eq(&index).is_none()
                && view.shared_memory().is_none_or(|it| !type_tags::was_built_shared(view, &it))
            {
                type_tags::send_by_value(view);
            }
        }
    }
}
